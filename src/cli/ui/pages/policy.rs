//! The Policy pages: what each policy matches, and the lint findings in its status.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::policy_editor::to_editable_policy;
use super::workloads::classify_binding;
use super::{DEFAULT_PAGE_SIZE, build_search_filter, select_page};
use crate::api::binding::ResourceBinding;
use crate::api::object::{ObjectKey, as_items, format_truncated_list};
use crate::api::{self, KnownResource};
use crate::cli::ui::reader::{PageReader, index_clusters};
use crate::cli::ui::route::{POLICY_KINDS, build_link, format_object_path};
use crate::manifest::to_yaml;
use crate::propagation::plan::rollout_policy::CompiledRolloutPolicy;

const MATCH_PAGE_SIZE: usize = 15;

pub(super) async fn load_policies(reader: &PageReader) -> anyhow::Result<Value> {
    // Reports a forbidden namespace, which the next list would omit.
    reader
        .list_objects(api::PROPAGATION_POLICY, &reader.namespace)
        .await?;
    let mut objects = reader
        .list_permitted_objects(&POLICY_KINDS, &reader.namespace)
        .await?;
    let matches_search = build_search_filter(reader);
    objects.retain(|object| matches_search(&object.key));
    objects.sort_by(|a, b| a.key.namespace().cmp(b.key.namespace()));
    objects.sort_by_cached_key(|object| !object.has_findings());
    let (objects, pager) = select_page(reader, "page", &objects, DEFAULT_PAGE_SIZE);
    let policies = objects.iter().map(|object| json!({"link": build_link(&object.key), "status": object.parse_object()["status"]}));
    Ok(json!({"policies": Vec::from_iter(policies), "pager": pager}))
}

pub(super) async fn load_policy(
    reader: &PageReader,
    resource: KnownResource,
    key: &ObjectKey,
) -> anyhow::Result<Value> {
    let stored = reader
        .require_object(resource, key.namespace(), key.name())
        .await?
        .parse_object();
    let (editable, redacted_count) = to_editable_policy(&stored);
    let spec = &editable["spec"];
    let mut rules = Vec::from_iter(as_items(&spec["overrideRules"]).iter().map(to_yaml));
    if spec["overriders"].is_object() {
        rules.push(to_yaml(&json!({"overriders": spec["overriders"]})));
    }
    let (matches, pager) = if CompiledRolloutPolicy::is_policy_key(key) {
        list_rollouts(reader, key).await?
    } else {
        list_templates(reader, key).await?
    };
    Ok(json!({
        "link": build_link(key),
        "status": stored["status"],
        "rules": rules,
        "yaml": to_yaml(&editable),
        "redactedCount": redacted_count,
        "matches": matches,
        "pager": pager,
    }))
}

/// Lists the templates whose bindings record `policy`.
async fn list_templates(reader: &PageReader, policy: &ObjectKey) -> anyhow::Result<(Value, Value)> {
    let objects = match policy.namespace() {
        "" => reader.list_bindings().await?,
        namespace => {
            reader
                .list_available_objects(api::RESOURCE_BINDING, namespace)
                .await?
        }
    };
    let has_policy = |(_, binding): &(&ObjectKey, &ResourceBinding)| {
        let mut references = binding
            .spec
            .policy
            .iter()
            .chain(&binding.spec.override_policies);
        references
            .any(|reference| reference.name == policy.name() && reference.kind == policy.kind())
    };
    let bindings: Vec<_> = objects
        .iter()
        .filter_map(|object| object.as_binding())
        .filter(has_policy)
        .collect();
    let (bindings, pager) = select_page(reader, "page", &bindings, MATCH_PAGE_SIZE);
    let clusters = index_clusters(
        &reader
            .list_clusters(policy.namespace())
            .await
            .unwrap_or_default(),
    );
    let not_ready_clusters: HashSet<&str> = clusters
        .0
        .values()
        .filter(|cluster| cluster.is_not_ready())
        .map(|cluster| &*cluster.name)
        .collect();
    let describe_binding = |(template, binding): &(&ObjectKey, &ResourceBinding)| {
        let mut link = build_link(template);
        link["url"] = format_object_path(template).into();
        json!({
            "link": link,
            "state": classify_binding(binding, &not_ready_clusters, |_| true),
            "clusters": format_truncated_list(binding.spec.list_target_clusters().iter(), 4),
        })
    };
    Ok((bindings.iter().map(describe_binding).collect(), pager))
}

/// Lists the Rollouts of `policy`.
async fn list_rollouts(reader: &PageReader, policy: &ObjectKey) -> anyhow::Result<(Value, Value)> {
    let objects = reader
        .list_objects(api::ROLLOUT, policy.namespace())
        .await?;
    let rollouts = objects
        .iter()
        .filter_map(|object| Some((&object.key, object.as_rollout()?)));
    let rollouts: Vec<_> = rollouts
        .filter(|(_, rollout)| rollout.get_policy_key().as_ref() == Some(policy))
        .collect();
    let (rollouts, pager) = select_page(reader, "page", &rollouts, MATCH_PAGE_SIZE);
    let matches = rollouts.iter().map(|(key, rollout)| {
        let names = Vec::from_iter(rollout.status.iter_cluster_statuses().map(|(name, _)| name));
        json!({"link": build_link(key), "state": rollout.status.phase, "clusters": format_truncated_list(names.iter(), 4)})
    });
    Ok((matches.collect(), pager))
}
