//! Serves what the plans of one namespace read from outside it, so that a tenant can preview them.
//!
//! A response has only what that tenant could also observe by propagating an object.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::attributes::{RequestAttributes, ResourceAttributes};
use crate::api::labels::{LAST_APPLIED, SYSTEM_NAMESPACE};
use crate::api::object::{ObjectExt, as_items};
use crate::api::selector::matches_pattern;
use crate::api::{self, KnownResource};
use crate::runtime::client::{Client, Error, ListQuery, ServedResource, build_object_path};

const POLICY_KINDS: [KnownResource; 3] = [
    api::CLUSTER_PROPAGATION_POLICY,
    api::CLUSTER_OVERRIDE_POLICY,
    api::CLUSTER_ROLLOUT_POLICY,
];
const DATABASE_DEFINITION_KINDS: [KnownResource; 3] = [
    api::CLUSTER_DEFINITION,
    api::CLUSTER_VERSION,
    api::CONFIG_CONSTRAINT,
];
/// The fields of a Cluster's spec that scheduling reads. The others describe its connection.
const CLUSTER_SPEC_FIELDS: [&str; 6] =
    ["syncMode", "provider", "region", "zone", "zones", "taints"];

/// A kind of input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum PlanInput {
    /// The members, without their endpoints and credentials.
    Clusters,
    /// The policies that can select an object of the namespace, without their other selectors.
    Policies(KnownResource),
    /// Hooks and definitions, which apply to every namespace.
    Definitions(KnownResource),
    /// One CRD, by name.
    Crd,
    /// The namespace itself.
    Namespace,
    /// The ConfigMaps that database definitions refer to.
    ConfigTemplates,
    /// The hub's own Secrets. A plan asks for stored renders, but a preview renders again, so the
    /// list is empty.
    StoredRenders,
}

impl PlanInput {
    /// `None` if `request` is not a list of a plan input.
    pub(super) fn from_request(request: &ResourceAttributes) -> Option<Self> {
        let find_kind = |kinds: &[KnownResource]| {
            kinds
                .iter()
                .copied()
                .find(|kind| request.is_resource(*kind))
        };
        if request.verb != "list" {
            return None;
        }
        if !request.namespace.is_empty() {
            let is_system_secret =
                request.is_resource(api::SECRET) && request.namespace == SYSTEM_NAMESPACE;
            return (request
                .is_resource(api::CONFIG_MAP)
                .then_some(Self::ConfigTemplates))
            .or(is_system_secret.then_some(Self::StoredRenders));
        }
        (find_kind(&POLICY_KINDS).map(Self::Policies))
            .or(find_kind(&DATABASE_DEFINITION_KINDS).map(Self::Definitions))
            .or(find_kind(&[api::INTERPRETER]).map(Self::Definitions))
            .or(request.is_resource(api::CLUSTER).then_some(Self::Clusters))
            .or(request
                .is_resource(api::NAMESPACE)
                .then_some(Self::Namespace))
            .or((request.is_resource(api::CRD) && !request.name.is_empty()).then_some(Self::Crd))
    }

    /// The permission in `namespace` that reveals as much as this input does.
    pub(super) fn get_required_permission(self, namespace: &str) -> RequestAttributes {
        RequestAttributes::Resource(match self {
            Self::Clusters => ResourceAttributes::new("list", api::RESOURCE_BINDING, namespace),
            _ => ResourceAttributes::new("create", api::PROPAGATION_POLICY, namespace),
        })
    }

    /// Builds the response to `request` for the tenant of `namespace`.
    pub(super) async fn read_list(
        self,
        hub: &Client,
        request: &ResourceAttributes,
        namespace: &str,
    ) -> Result<Value, Error> {
        let mut items = match self {
            Self::Clusters => {
                let mut clusters = hub.list_objects(&ListQuery::new(api::CLUSTER)).await?;
                clusters.iter_mut().for_each(redact_cluster);
                clusters
            }
            Self::Policies(kind) => {
                let mut policies = hub.list_objects(&ListQuery::new(kind)).await?;
                if !policies.is_empty() {
                    let discovered = hub.discover_resources().await?.resources.into_iter();
                    let resources: Vec<_> = discovered.map(|entry| entry.resource).collect();
                    policies.retain_mut(|policy| restrict_policy(policy, namespace, &resources));
                }
                policies
            }
            Self::Definitions(kind) => hub.list_objects(&ListQuery::new(kind)).await?,
            Self::Crd => Vec::from_iter(
                hub.get_object(build_object_path(api::CRD, "", &request.name))
                    .await?,
            ),
            Self::Namespace => Vec::from_iter(
                hub.get_object(build_object_path(api::NAMESPACE, "", namespace))
                    .await?,
            ),
            Self::ConfigTemplates => read_config_templates(hub, request).await?,
            Self::StoredRenders => Vec::new(),
        };
        items.retain(|item| request.name.is_empty() || item.name() == request.name);
        for item in &mut items {
            // Both can contain the fields that were removed.
            remove_field(item, "/metadata", "managedFields");
            remove_field(item, "/metadata/annotations", LAST_APPLIED);
        }
        Ok(json!({"apiVersion": "v1", "kind": "List", "metadata": {}, "items": items}))
    }
}

fn remove_field(object: &mut Value, pointer: &str, field: &str) {
    if let Some(Value::Object(fields)) = object.pointer_mut(pointer) {
        fields.remove(field);
    }
}

fn redact_cluster(cluster: &mut Value) {
    if let Some(Value::Object(spec)) = cluster.get_mut("spec") {
        spec.retain(|field, _| CLUSTER_SPEC_FIELDS.contains(&field.as_str()));
    }
    remove_field(cluster, "/status", "leftBehind");
    // A connection error can quote the endpoint.
    if let Some(Value::Array(conditions)) = cluster.pointer_mut("/status/conditions") {
        for message in conditions
            .iter_mut()
            .filter_map(|condition| condition.get_mut("message"))
        {
            *message = "".into();
        }
    }
}

/// Removes the selectors for other namespaces and for cluster-scoped kinds. Returns false if the
/// policy had no others.
fn restrict_policy(policy: &mut Value, namespace: &str, resources: &[ServedResource]) -> bool {
    remove_field(policy, "", "status");
    let can_match = |selector: &Value| {
        let read_field = |field: &str| selector[field].as_str().unwrap_or_default();
        let mut scopes = (resources.iter())
            .filter(|resource| {
                matches_pattern(read_field("kind"), &resource.kind)
                    && matches_pattern(read_field("apiVersion"), &resource.api_version)
            })
            .map(|resource| resource.namespaced)
            .peekable();
        // An Application can render a kind that only the members serve.
        ["", namespace].contains(&read_field("namespace"))
            && (scopes.peek().is_none() || scopes.any(|is_namespaced| is_namespaced))
    };
    match policy.pointer_mut("/spec/resourceSelectors") {
        Some(Value::Array(selectors)) if !selectors.is_empty() => {
            selectors.retain(can_match);
            !selectors.is_empty()
        }
        _ => true,
    }
}

/// Adds to `names` the ConfigMaps of `namespace` that a part of a definition refers to.
fn collect_template_names(value: &Value, namespace: &str, names: &mut BTreeSet<String>) {
    let Value::Object(fields) = value else {
        for item in as_items(value) {
            collect_template_names(item, namespace, names);
        }
        return;
    };
    let referenced_namespace = value["namespace"].as_str().filter(|name| !name.is_empty());
    for (field, child) in fields {
        match (field.as_str(), child.as_str()) {
            ("templateRef" | "scriptConfigMapRef", Some(name))
                if referenced_namespace.unwrap_or("default") == namespace && !name.is_empty() =>
            {
                names.insert(name.to_owned());
            }
            _ => collect_template_names(child, namespace, names),
        }
    }
}

async fn read_config_templates(
    hub: &Client,
    request: &ResourceAttributes,
) -> Result<Vec<Value>, Error> {
    let mut names = BTreeSet::new();
    for kind in DATABASE_DEFINITION_KINDS {
        for definition in hub.list_objects(&ListQuery::new(kind)).await? {
            collect_template_names(&definition["spec"], &request.namespace, &mut names);
        }
    }
    names.retain(|name| request.name.is_empty() || *name == request.name);
    let mut templates = Vec::new();
    for name in &names {
        templates.extend(
            hub.get_object(build_object_path(api::CONFIG_MAP, &request.namespace, name))
                .await?,
        );
    }
    Ok(templates)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lists_of_plan_inputs_are_served() {
        for (verb, resource, namespace, expected) in [
            ("list", api::CLUSTER, "", Some(PlanInput::Clusters)),
            ("watch", api::CLUSTER, "", None),
            (
                "list",
                api::SECRET,
                SYSTEM_NAMESPACE,
                Some(PlanInput::StoredRenders),
            ),
            ("list", api::SECRET, "karmada-cluster", None),
            ("list", api::SECRET, "", None),
            ("list", api::CONFIG_MAP, "", None),
            ("list", api::DATABASE, "other", None),
            ("list", api::CRD, "", None),
            ("list", api::CLUSTER_RESOURCE_BINDING, "", None),
        ] {
            let request = ResourceAttributes::new(verb, resource, namespace);
            assert_eq!(PlanInput::from_request(&request), expected, "{request:?}");
        }
    }

    #[test]
    fn policy_keeps_only_selectors_that_can_match_the_namespace() {
        let [own, any, other] = [
            json!({"namespace": "shop"}),
            json!({"kind": "Pod"}),
            json!({"namespace": "bank"}),
        ];
        let wildcard = json!({"apiVersion": "v1", "kind": "*"});
        for (selectors, expected) in [
            (json!([own, other, any]), Some(json!([own, any]))),
            (json!([other]), None),
            (json!([{"apiVersion": "v1", "kind": "Node"}]), None),
            (
                json!([{"apiVersion": "*", "kind": "Node"}, wildcard]),
                Some(json!([wildcard])),
            ),
            (json!([]), Some(json!([]))),
        ] {
            let mut policy = json!({"spec": {"resourceSelectors": selectors}, "status": {}});
            assert_eq!(
                restrict_policy(&mut policy, "shop", &[api::NODE.into(), api::POD.into()])
                    .then_some(policy),
                expected.map(|selectors| json!({"spec": {"resourceSelectors": selectors}}))
            );
        }
    }

    #[test]
    fn template_references_default_to_the_default_namespace() {
        let spec = json!({"componentDefs": [{
            "configSpecs": [{"templateRef": "a"}, {"templateRef": "b", "namespace": "engines"}],
            "scripts": {"scriptConfigMapRef": "c", "namespace": ""},
        }]});
        let mut names = BTreeSet::new();
        collect_template_names(&spec, "default", &mut names);
        assert_eq!(Vec::from_iter(names), ["a", "c"]);
    }
}
