//! The versions of the inputs that a binding's status describes.
//!
//! The revision of a database, an application or a Secret with `valueFrom` is hashed with keys that
//! only the hub has. A client tells whether such a status is current by comparing these instead.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Map;

use super::{ApplicationCatalog, PlanContext, ResourceTemplate};
use crate::api;
use crate::api::binding::{BindingSpec, InputVersion, ObservedInputs};
use crate::api::labels::{LAST_APPLIED, SYSTEM_NAMESPACE};
use crate::api::object::{ObjectKey, SelectorTarget, compute_digest};
use crate::api::selector::matches_ignoring_labels;
use crate::database::render::DatabaseCatalog;

/// Bounds the size of a binding, since each cluster can have its own Secret.
const MAX_RECORDED_OBJECTS: usize = 2048;

/// Whether a plan of `template` that read `input_keys` has a revision that only the hub can compute.
pub(crate) fn has_keyed_revision(template: &ObjectKey, input_keys: &BTreeSet<ObjectKey>) -> bool {
    api::DATABASE.matches_key(template)
        || api::application::is_application_key(template)
        || (api::SECRET.matches_key(template) && !input_keys.is_empty())
}

/// Describes the current inputs of `template`. `None` unless [`has_keyed_revision`] holds.
pub(crate) fn record_observed_inputs<'a>(
    context: &PlanContext,
    template: &ResourceTemplate,
    spec: &BindingSpec,
    input_keys: &BTreeSet<ObjectKey>,
    get_object: impl Fn(&ObjectKey) -> Option<&'a ResourceTemplate>,
) -> Option<Box<ObservedInputs>> {
    // The hub's own records change only as a result of the other inputs.
    let is_user_input = |key: &&ObjectKey| {
        !(ApplicationCatalog::accepts_key(key)
            || (api::DATABASE.matches_key(&template.key)
                && api::SECRET.matches_key(key)
                && key.namespace() == SYSTEM_NAMESPACE))
    };
    let build_version = |key: &ObjectKey| {
        let resource = (DatabaseCatalog::KINDS.into_iter()).find(|kind| kind.matches_key(key))?;
        Some(InputVersion {
            kind: resource.kind.to_owned(),
            namespace: key.namespace().to_owned(),
            name: key.name().to_owned(),
            version: (get_object(key).map(ResourceTemplate::compute_content_hash))
                .unwrap_or_default(),
        })
    };
    has_keyed_revision(&template.key, input_keys).then(|| {
        Box::new(ObservedInputs {
            hash: compute_input_hash(context, template, spec),
            objects: (input_keys.iter().filter(is_user_input))
                .filter_map(build_version)
                .take(MAX_RECORDED_OBJECTS)
                .collect(),
        })
    })
}

/// The digest of `template`, of the override policies that can select it or an object that it
/// renders to, and of what those can read from the target clusters.
///
/// A client must get the same result, so it covers nothing that the gateway hides from a tenant.
pub(crate) fn compute_input_hash(
    context: &PlanContext,
    template: &ResourceTemplate,
    spec: &BindingSpec,
) -> String {
    let index = &context.override_policies;
    let mut policies = index.list_candidates(template.as_selector_target());
    // A binding does not record the labels of rendered objects.
    let no_labels = Map::new();
    for rendered in &spec.rendered_objects {
        let key = rendered.object.to_key(template.key.namespace());
        let target = SelectorTarget {
            api_version: &rendered.object.api_version,
            kind: key.kind(),
            namespace: key.namespace(),
            name: key.name(),
            labels: &no_labels,
        };
        policies.extend(index.find_candidates(target).into_iter().filter(|policy| {
            let selectors = policy.selectors();
            selectors.is_empty()
                || (selectors.iter()).any(|selector| matches_ignoring_labels(selector, target))
        }));
    }
    let policy_versions: BTreeMap<_, _> = (policies.into_iter())
        .map(|policy| (&policy.uid, policy.generation))
        .collect();
    let clusters: Vec<_> = (spec.list_target_clusters().into_iter())
        .filter_map(|name| context.get_cluster(name))
        .map(|cluster| {
            let annotations: BTreeMap<_, _> = (cluster.annotations.iter())
                .filter(|(key, _)| *key != LAST_APPLIED)
                .collect();
            let spec = &cluster.spec;
            let topology = (&spec.provider, &spec.region, &spec.zones);
            (&cluster.labels, annotations, topology)
        })
        .collect();
    let inputs = (template.compute_content_hash(), policy_versions, clusters);
    compute_digest(serde_json::to_vec(&inputs).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::{Value, json};

    use super::*;

    fn build_policy(selector: &Value, generation: i64) -> Value {
        json!({
            "apiVersion": "policy.karmada.io/v1alpha1",
            "kind": "ClusterOverridePolicy",
            "metadata": {"name": "policy", "uid": "u1", "generation": generation},
            "spec": {"resourceSelectors": [selector], "overrideRules": []},
        })
    }

    fn build_cluster(name: &str, metadata_field: &str, key: &str) -> Value {
        json!({
            "apiVersion": "cluster.karmada.io/v1alpha1",
            "kind": "Cluster",
            "metadata": {"name": name, metadata_field: {key: "value"}},
            "spec": {},
        })
    }

    fn compute_hash_with(object: &Value) -> String {
        let template = ResourceTemplate::new(json!({
            "apiVersion": "pennant.dev/v1alpha1",
            "kind": "Application",
            "metadata": {"name": "shop", "namespace": "shop"},
        }));
        let spec = json!({
            "resource": {"apiVersion": template.api_version, "kind": "Application", "name": "shop"},
            "clusters": [{"name": "eu"}],
            "parts": [{"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"}],
        });
        let mut context = PlanContext::default();
        for object in [&build_cluster("eu", "labels", "tier"), object] {
            context.insert_object(object).unwrap();
        }
        compute_input_hash(
            &context,
            &template,
            &BindingSpec::deserialize(spec).unwrap(),
        )
    }

    #[test]
    fn hash_changes_only_with_policies_and_clusters_that_can_affect_the_template() {
        let mut unchanged = build_cluster("eu", "labels", "tier");
        let initial_hash = compute_hash_with(&unchanged);
        let labels = json!({"matchLabels": {"app": "web"}});
        for (selector, is_relevant) in [
            (
                json!({"apiVersion": "pennant.dev/v1alpha1", "kind": "Application"}),
                true,
            ),
            (
                json!({"apiVersion": "apps/v1", "kind": "Deployment", "labelSelector": labels}),
                true,
            ),
            (
                json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "other"}),
                false,
            ),
            (
                json!({"apiVersion": "apps/v1", "kind": "Deployment", "namespace": "bank"}),
                false,
            ),
            (
                json!({"apiVersion": "example.com/v1", "kind": "Deployment"}),
                false,
            ),
        ] {
            let [created, edited] =
                [1, 2].map(|generation| compute_hash_with(&build_policy(&selector, generation)));
            assert_eq!(created != initial_hash, is_relevant, "{selector}");
            assert_eq!(edited != created, is_relevant, "{selector}");
        }
        unchanged["metadata"]["annotations"] = json!({LAST_APPLIED: "{}"});
        for (cluster, is_relevant) in [
            (build_cluster("eu", "labels", "zone"), true),
            (build_cluster("us", "labels", "zone"), false),
            (unchanged, false),
        ] {
            assert_eq!(
                compute_hash_with(&cluster) != initial_hash,
                is_relevant,
                "{cluster}"
            );
        }
    }
}
