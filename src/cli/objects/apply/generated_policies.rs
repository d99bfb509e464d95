//! The per-template propagation policies that `--all-clusters` and `--cluster` generate.

use anyhow::ensure;
use serde_json::{Value, json};

use crate::api::binding::ResourceBinding;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::{self, KnownResource};
use crate::cli::clients::select_clusters;
use crate::cli::objects::binding_index::{BindingIndex, read_bindings};
use crate::manifest::ManifestDocument;
use crate::propagation::plan::ExclusionReason;
use crate::runtime::client::Client;
use crate::runtime::stderr::print_stderr;

/// Label on a generated policy. `delete` deletes such a policy together with its template.
pub(crate) const GENERATED_BY_LABEL: &str = "pennant.dev/generated-by";

/// Returns the kind and name of the policy for `template`. A hash suffix avoids name collisions.
pub(crate) fn derive_policy_name(template: &ObjectKey) -> (KnownResource, String) {
    let kind = if template.namespace().is_empty() {
        api::CLUSTER_PROPAGATION_POLICY
    } else {
        api::PROPAGATION_POLICY
    };
    let [_, hashed_name] = api::binding::compute_binding_names(template);
    (kind, hashed_name)
}

/// Generates a policy per template in `documents`, targeting `members` or all if that is empty.
pub(crate) async fn generate_policies(
    hub: &Client,
    documents: &[&ManifestDocument],
    members: &[String],
) -> anyhow::Result<Vec<ManifestDocument>> {
    if !members.is_empty() {
        let registered = select_clusters(hub, &[]).await?;
        let objects = registered
            .iter()
            .chain(documents.iter().map(|document| &document.object));
        let member_names: Vec<_> = objects
            .filter(|object| api::CLUSTER.matches_key(&object.to_key()))
            .map(ObjectExt::name)
            .collect();
        for member in members {
            ensure!(
                member_names.contains(&member.as_str()),
                "--cluster: the hub has no member {member:?}; the members are {member_names:?}"
            );
        }
    }
    for ManifestDocument { object, .. } in documents {
        let exclusion = ExclusionReason::from_object(object)
            .filter(|exclusion| !exclusion.is_selectable_by_name());
        // Policies and Namespaces never need a policy.
        if let Some(exclusion) = exclusion.filter(|reason| {
            !matches!(
                reason,
                ExclusionReason::Kind | ExclusionReason::BuiltInNamespace
            )
        }) {
            print_stderr!(
                "warning: {} is not propagated: {exclusion}",
                object.to_key()
            );
        }
    }
    let templates: Vec<_> = documents
        .iter()
        .filter(|document| BindingIndex::requires_policy(&document.object))
        .collect();
    let keys: Vec<_> = templates
        .iter()
        .map(|template| template.object.to_key())
        .collect();
    for (template, result) in read_bindings(hub, &Vec::from_iter(&keys)).await {
        if let Ok(Some(binding)) = result {
            warn_if_template_is_claimed(template, &binding);
        }
    }
    let policy = |template: &&ManifestDocument| ManifestDocument {
        object: build_policy(&template.object, members),
        location: template.location.clone(),
    };
    Ok(templates.into_iter().map(policy).collect())
}

/// Builds a policy that propagates `template` to `members`.
pub(crate) fn build_policy(template: &Value, members: &[String]) -> Value {
    let (kind, name) = derive_policy_name(&template.to_key());
    let selector = json!({
        "apiVersion": template.api_version(),
        "kind": template.kind(),
        "name": template.name(),
    });
    json!({
        "apiVersion": kind.api_version,
        "kind": kind.kind,
        "metadata": {
            "namespace": template.namespace(),
            "name": name,
            "labels": {GENERATED_BY_LABEL: "apply"},
        },
        "spec": {
            "resourceSelectors": [selector],
            "placement": {"clusterAffinity": {"clusterNames": members}},
        },
    })
}

/// Warns if another policy claims `template`. Claims persist, so the new policy has no effect.
fn warn_if_template_is_claimed(template: &ObjectKey, binding: &ResourceBinding) {
    if let Some(policy) = binding
        .get_policy_key()
        .filter(|policy| policy.name() != derive_policy_name(template).1)
    {
        print_stderr!(
            "warning: {policy} already claims {template}, and continues to determine its placement"
        );
    }
}
