//! The Object page: `pennant explain` and `pennant status` for one template, and one member's view.

use std::collections::HashSet;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::member_objects::{load_hub_events, load_member_objects};
use super::versions::list_rollout_templates;
use crate::api;
use crate::api::application::is_application_key;
use crate::api::binding::{ResourceBinding, get_binding_resource};
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::rollout::Rollout;
use crate::cli::app::renderer::render_application;
use crate::cli::operate::status::view::summarize_binding;
use crate::cli::preview::live::NamespaceScope;
use crate::cli::ui::cache::CachedObject;
use crate::cli::ui::error::{PageError, PageErrorKind, to_section};
use crate::cli::ui::reader::{
    CachedObjects, PageReader, PlanInputCache, build_name_query, index_clusters,
};
use crate::cli::ui::route::build_link;
use crate::cli::ui::yaml_view::{build_comparison, describe_field, describe_source};
use crate::preview::explain::{ExplainOptions, explain_template};
use crate::preview::{SecretVisibility, SourceLocations, list_decode_errors};
use crate::propagation::interpreter::is_propagatable_kind;
use crate::propagation::plan::{DISRUPTION_BUDGET_KIND, PlanSet};

pub(super) async fn load_object(reader: &PageReader, key: &ObjectKey) -> anyhow::Result<Value> {
    let discovery = reader.cache.discover_resources().await;
    let resource = discovery
        .find_preferred(key.group_kind())
        .filter(|resource| {
            is_propagatable_kind(key.group_kind())
                && resource.namespaced != key.namespace().is_empty()
        })
        .ok_or_else(|| PageError::new_not_found(format!("the template {key}")))?;
    let template_query = build_name_query(resource.clone(), key);
    let (bindings, templates, cluster_objects) = tokio::join!(
        reader.list_objects(get_binding_resource(key.namespace()), key.namespace()),
        reader.list_query(&template_query),
        reader.list_clusters(key.namespace()),
    );
    let bindings = bindings?;
    let binding = bindings
        .iter()
        .filter_map(|object| object.as_binding())
        .find(|(template, _)| *template == key)
        .map(|(_, binding)| binding);
    // A caller can read the binding of a Secret without being able to read the Secret.
    if binding.is_none() && templates?.is_empty() {
        return Err(PageError::new_not_found(key).into());
    }
    let cluster_objects = cluster_objects.unwrap_or_default();
    let statuses = binding
        .map(|binding| index_clusters(&cluster_objects).list_member_statuses(binding))
        .unwrap_or_default();
    let cluster = reader
        .get_param("cluster")
        .or(statuses.first().map(|status| status.cluster));

    let member_objects = async {
        let (name, binding) = cluster
            .zip(binding)
            .filter(|(name, _)| statuses.iter().any(|status| status.cluster == *name))?;
        let object = cluster_objects
            .iter()
            .find(|object| object.name() == name)
            .cloned();
        let object = object.unwrap_or_else(|| json!({"metadata": {"name": name}}));
        Some(to_section(
            load_member_objects(reader, &object, binding).await,
        ))
    };
    let (plan_set, member_objects, hub_events, rollout) = tokio::join!(
        plan_object(reader, key, &bindings),
        member_objects,
        load_hub_events(reader, key, binding),
        find_rollout(reader, key, cluster)
    );
    let namespace = key.namespace();
    let dependents = binding.iter().flat_map(|binding| &binding.spec.required_by);
    Ok(json!({
        "link": build_link(key),
        "cluster": cluster,
        "message": binding.map(summarize_binding),
        "drift": binding.and_then(|binding| binding.status.last_drift.as_ref()),
        "dependents": Vec::from_iter(dependents.map(|dependent| build_link(&dependent.to_key(namespace)))),
        "statuses": statuses.iter().map(|status| (status.cluster, json!(status))).collect::<Value>(),
        "rollout": rollout,
        "explanation": to_section(plan_set.and_then(|plan_set| describe_plan(reader, &plan_set, key, cluster))),
        "member": member_objects,
        "hubEvents": to_section(hub_events),
    }))
}

/// Whether the plan of another template can read `binding`, whose template is `key`.
fn affects_other_plans(key: &ObjectKey, binding: &ResourceBinding) -> bool {
    let spec = &binding.spec;
    !spec.dependencies.is_empty()
        || !spec.quota_usage.is_empty()
        || !spec.pod_labels.is_empty()
        || !api::is_default(&spec.workload_groups)
        || key.kind() == DISRUPTION_BUDGET_KIND.1
}

/// Reads no binding that cannot affect the plan of `key`, and renders no such database or application.
async fn plan_object(
    reader: &PageReader,
    key: &ObjectKey,
    bindings: &CachedObjects,
) -> anyhow::Result<PlanSet> {
    let bindings = bindings.iter().filter_map(|object| object.as_binding());
    let peers = bindings.filter(|(template, binding)| affects_other_plans(template, binding));
    let related_keys: HashSet<&ObjectKey> =
        peers.map(|(template, _)| template).chain([key]).collect();
    let is_included = |object: &CachedObject| match object.as_binding() {
        Some((template, _)) => related_keys.contains(template),
        // An application can depend on another.
        None if is_application_key(&object.key) && is_application_key(key) => true,
        None if is_application_key(&object.key) || api::DATABASE.matches_key(&object.key) => {
            related_keys.contains(&object.key)
        }
        None => true,
    };
    let cache = PlanInputCache {
        reader,
        is_included: &is_included,
    };
    let hub = cache.create_hub_reader().await?.with_renderer();
    let mut hub = hub
        .read_base_objects(NamespaceScope::from_namespaces([key.namespace()]))
        .await?;
    hub.read_named_objects(std::slice::from_ref(key)).await?;
    hub.into_plans().await
}

fn describe_plan(
    reader: &PageReader,
    plan_set: &PlanSet,
    key: &ObjectKey,
    cluster: Option<&str>,
) -> anyhow::Result<Value> {
    let planned = plan_set
        .templates
        .iter()
        .find(|planned| planned.template.key == *key)
        .ok_or_else(|| {
            PageError::new(
                PageErrorKind::NotFound,
                format!("{key} is deleted from the hub"),
            )
        })?;
    let decode_errors = list_decode_errors(plan_set, planned);
    anyhow::ensure!(
        decode_errors.is_empty(),
        "cannot explain {key}: {}",
        decode_errors.join("; ")
    );
    let locations = SourceLocations::default();
    let explain = |cluster_filter| {
        let options = ExplainOptions {
            cluster_filter,
            field: None,
            secret_visibility: SecretVisibility::Masked,
            locations: &locations,
            renderer: render_application,
        };
        explain_template(&plan_set.context, planned, Timestamp::now(), options)
    };
    let explanation = explain(None)?;
    let mut view = json!({
        "claimedBy": explanation.claimed_by.as_ref().map(describe_source),
        "notPropagated": explanation.not_propagated_reason,
        "skippedPolicies": Vec::from_iter(explanation.skipped_policies.iter().map(describe_source)),
        "clusters": explanation.clusters,
    });
    let manifests = cluster
        .and_then(|name| planned.plan.find_group(name))
        .map_or(&[][..], |group| group.manifests());
    let requested = manifests
        .iter()
        .find(|manifest| reader.get_param("manifest") == Some(manifest.key.to_string().as_str()));
    let workload = manifests
        .iter()
        .find(|manifest| manifest.replicas.is_some());
    let Some(manifest) = requested.or(workload).or(manifests.first()) else {
        return Ok(view);
    };
    let Some(overrides) = explain(cluster)?.overrides.pop() else {
        return Ok(view);
    };
    let manifest_name = manifest.key.to_string();
    let rendered = overrides
        .objects
        .iter()
        .find(|object| object.name == manifest_name);
    let manifest_fields =
        (manifest.key != *key).then(|| rendered.map_or(&[][..], |object| &object.fields));
    let unapplied_rules = overrides
        .not_applied
        .iter()
        .chain(rendered.into_iter().flat_map(|object| &object.not_applied));
    view["manifest"] = json!({
        "name": manifest_name,
        "names": Vec::from_iter(manifests.iter().map(|manifest| manifest.key.to_string())),
        "comparison": build_comparison(planned.template.parse_object(), manifest.parse_object(), &overrides.fields, manifest_fields),
        "fields": Vec::from_iter(overrides.fields.iter().chain(manifest_fields.unwrap_or_default()).map(describe_field)),
        "unappliedRules": Vec::from_iter(unapplied_rules.map(describe_source)),
    });
    Ok(view)
}

/// Describes the Rollout that gates the template `key`, and the revision that `cluster` runs.
async fn find_rollout(
    reader: &PageReader,
    key: &ObjectKey,
    cluster: Option<&str>,
) -> Option<Value> {
    let mut objects = reader
        .list_objects(
            api::ROLLOUT,
            Rollout::get_storage_namespace(key.namespace()),
        )
        .await
        .ok()?;
    if !key.namespace().is_empty() && !reader.is_tenant {
        objects.extend(
            reader
                .list_objects(api::ROLLOUT, Rollout::get_storage_namespace(""))
                .await
                .ok()?,
        );
    }
    for object in &objects {
        if let Some(rollout) = object.as_rollout()
            && list_rollout_templates(reader, rollout).await.contains(key)
        {
            let cluster_status = rollout
                .status
                .iter_cluster_statuses()
                .find(|(name, _)| cluster == Some(name.as_str()));
            return Some(json!({
                "link": build_link(&object.key),
                "phase": rollout.status.phase,
                "revision": rollout.status.revision,
                "clusterStatus": cluster_status.map(|(_, status)| status),
            }));
        }
    }
    None
}
