//! The EndpointSlices and Services that a member needs to reach the pods of other members.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::api::multi_cluster_service::{ENDPOINT_SLICE, ServiceScope};
use crate::api::object::{ObjectExt, ObjectKey, as_items, compute_digest, set_metadata_entry};
use crate::api::{self, labels};

/// Label on the objects that this module builds: the hub's id. It is not [`labels::HUB`], since no
/// binding lists them.
pub(crate) const OWNER_LABEL: &str = "pennant.dev/endpoints-hub";
const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
const SOURCE_CLUSTER_LABEL: &str = "multicluster.kubernetes.io/source-cluster";
const IMPORT_NAME_LABEL: &str = "multicluster.kubernetes.io/service-name";
/// Annotation on the same objects: the name of the shared Service.
const SHARED_SERVICE_ANNOTATION: &str = "pennant.dev/shared-service";
const IMPORT_PREFIX: &str = "imported-";
const MAX_SERVICE_NAME_BYTES: usize = 63;

/// How the hub shares one Service.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ServiceSharing {
    /// From a MultiClusterService: the endpoints join the Service of the same name.
    pub(crate) merged: Option<ServiceScope>,
    /// From a ServiceExport, with the Service's spec: the endpoints get a Service of their own.
    pub(crate) imported: Option<(ServiceScope, Value)>,
    /// Whether an input is invalid or unreadable, so that the members' objects stay as they are.
    pub(crate) is_suspended: bool,
}

/// By the key of the Service.
pub(crate) type SharedServices = BTreeMap<ObjectKey, ServiceSharing>;

/// What the hub's objects say is shared.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct SharingView {
    pub(crate) services: SharedServices,
    /// Whether the ServiceExports cannot be listed, so that `services` may lack some.
    pub(crate) has_unread_exports: bool,
}

/// The slices of one member, by the key of each Service that it was read for.
pub(crate) type PublishedSlices = BTreeMap<ObjectKey, Vec<Arc<Value>>>;
/// By the name of each member that is not lost. `None` if its slices have not been read yet.
pub(crate) type ProviderSlices = BTreeMap<String, Option<Arc<PublishedSlices>>>;

/// An EndpointSlice or Service on a member.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum MemberEndpoints {
    /// The member's own slice, with only its ready endpoints.
    Local {
        service: ObjectKey,
        slice: Arc<Value>,
    },
    /// An object that this hub wrote.
    Copy {
        service: ObjectKey,
        source_cluster: Option<String>,
        uid: String,
        hash: String,
    },
    /// A copy by another hub or controller, which is never published again.
    Foreign,
}

impl MemberEndpoints {
    pub(crate) fn from_object(object: &Value, hub_id: &str) -> Self {
        let source_cluster = object.get_label(SOURCE_CLUSTER_LABEL);
        if object.get_label(OWNER_LABEL) == Some(hub_id) {
            return Self::Copy {
                service: get_shared_service(object),
                source_cluster: source_cluster.map(str::to_owned),
                uid: object.get_metadata_field("uid").to_owned(),
                hash: hash_content(object),
            };
        }
        let manager = object
            .get_label("endpointslice.kubernetes.io/managed-by")
            .unwrap_or_default();
        if source_cluster.is_some() || manager.ends_with(".karmada.io") {
            return Self::Foreign;
        }
        // Node names, pod references and topology hints mean nothing on another member.
        let build_endpoint = |endpoint: &Value| {
            let mut copy = select_fields(endpoint, &["addresses", "hostname", "zone"]);
            copy["conditions"] = json!({"ready": true});
            copy
        };
        let mut slice = select_fields(object, &["addressType", "ports"]);
        slice["metadata"] = json!({"name": object.name()});
        slice["endpoints"] = (as_items(&object["endpoints"]).iter())
            .filter(|endpoint| endpoint["conditions"]["ready"] != false)
            .map(build_endpoint)
            .collect();
        let service_name = object.get_label(SERVICE_NAME_LABEL).unwrap_or_default();
        Self::Local {
            service: api::SERVICE.build_key(object.namespace(), service_name),
            slice: Arc::new(slice),
        }
    }
}

fn select_fields(object: &Value, fields: &[&str]) -> Value {
    let entries = fields.iter().filter(|field| !object[field].is_null());
    Value::Object(
        entries
            .map(|field| ((*field).to_owned(), object[field].clone()))
            .collect(),
    )
}

/// A slice's hash is that of its content, so that drift is repaired. A Service has defaults, so its
/// hash is the annotation.
fn hash_content(object: &Value) -> String {
    match object.get_annotation(labels::HASH) {
        Some(hash) => hash.to_owned(),
        None => compute_digest(
            json!([as_items(&object["endpoints"]), as_items(&object["ports"])]).to_string(),
        ),
    }
}

/// Selects the slices of `services` from a member's `objects`.
pub(crate) fn select_published_slices<'a>(
    services: &SharedServices,
    objects: impl Iterator<Item = &'a MemberEndpoints>,
) -> PublishedSlices {
    let mut published: PublishedSlices = services
        .keys()
        .map(|service| (service.clone(), Vec::new()))
        .collect();
    for object in objects {
        if let MemberEndpoints::Local { service, slice } = object
            && services.contains_key(service)
            && !as_items(&slice["endpoints"]).is_empty()
        {
            published
                .entry(service.clone())
                .or_default()
                .push(slice.clone());
        }
    }
    published
}

/// One write to a member.
#[derive(Debug, PartialEq)]
pub(crate) enum EndpointWrite {
    Apply(Value),
    Create(Value),
    Delete { key: ObjectKey, uid: String },
}

/// The state that one member's writes are computed from.
pub(crate) struct ConsumerState<'a> {
    pub(crate) hub_id: &'a str,
    pub(crate) cluster: &'a str,
    pub(crate) view: &'a SharingView,
    pub(crate) providers: &'a ProviderSlices,
}

impl ConsumerState<'_> {
    /// The writes that give the member its copies, each with the key of its shared Service. A copy
    /// stays while its provider has not been read, so a restart of the hub withdraws nothing.
    pub(crate) fn plan_writes<'o>(
        &self,
        objects: impl Iterator<Item = (&'o ObjectKey, &'o MemberEndpoints)>,
    ) -> Vec<(ObjectKey, EndpointWrite)> {
        let mut desired: BTreeMap<ObjectKey, (&ObjectKey, Value)> = (self.view.services.iter())
            .filter(|(_, sharing)| !sharing.is_suspended)
            .flat_map(|(service, sharing)| {
                let objects = self.build_objects(service, sharing).into_iter();
                objects.map(move |object| (object.to_key(), (service, object)))
            })
            .collect();
        let mut writes = Vec::new();
        for (key, object) in objects {
            let MemberEndpoints::Copy {
                service,
                source_cluster,
                uid,
                hash,
            } = object
            else {
                continue;
            };
            let provider = source_cluster
                .as_ref()
                .and_then(|name| self.providers.get(name));
            let is_source_unread = provider.is_some_and(|slices| {
                slices
                    .as_ref()
                    .is_none_or(|slices| !slices.contains_key(service))
            });
            let is_import = source_cluster.is_none() || key.name().starts_with(IMPORT_PREFIX);
            let is_retained = (is_import && self.view.has_unread_exports)
                || self
                    .view
                    .services
                    .get(service)
                    .is_some_and(|sharing| sharing.is_suspended || is_source_unread);
            let write = match desired.remove(key) {
                Some((_, object)) if hash_content(&object) == *hash => continue,
                Some((_, object)) => EndpointWrite::Apply(object),
                None if is_retained => continue,
                None => EndpointWrite::Delete {
                    key: key.clone(),
                    uid: uid.clone(),
                },
            };
            writes.push((service.clone(), write));
        }
        // A creation fails if the name is in use, where an apply would take the object over.
        writes.extend(
            desired
                .into_values()
                .map(|(service, object)| (service.clone(), EndpointWrite::Create(object))),
        );
        writes
    }

    fn build_objects(&self, service: &ObjectKey, sharing: &ServiceSharing) -> Vec<Value> {
        let mut objects = Vec::new();
        if let Some(scope) = sharing
            .merged
            .as_ref()
            .filter(|scope| scope.is_consumer(self.cluster))
        {
            let remote_slices = self
                .iter_slices(service, scope)
                .filter(|(provider, _)| *provider != self.cluster);
            objects.extend(
                remote_slices.map(|source| self.build_slice(service, service.name(), "", source)),
            );
        }
        if let Some((scope, spec)) = &sharing.imported
            && scope.is_consumer(self.cluster)
        {
            let mut derived = build_derived_service(service, spec);
            let hash = compute_digest(derived["spec"].to_string());
            set_metadata_entry(&mut derived, "annotations", labels::HASH, hash);
            set_metadata_entry(&mut derived, "labels", OWNER_LABEL, self.hub_id);
            for source in self.iter_slices(service, scope) {
                let mut slice = self.build_slice(service, derived.name(), IMPORT_PREFIX, source);
                set_metadata_entry(&mut slice, "labels", IMPORT_NAME_LABEL, service.name());
                objects.push(slice);
            }
            objects.push(derived);
        }
        objects
    }

    fn iter_slices<'s>(
        &'s self,
        service: &'s ObjectKey,
        scope: &'s ServiceScope,
    ) -> impl Iterator<Item = (&'s str, &'s Value)> {
        (self.providers.iter())
            .filter(|(provider, _)| scope.is_provider(provider))
            .filter_map(|(provider, slices)| Some((provider, slices.as_ref()?.get(service)?)))
            .flat_map(|(provider, slices)| slices.iter().map(|slice| (provider.as_str(), &**slice)))
    }

    fn build_slice(
        &self,
        service: &ObjectKey,
        target: &str,
        prefix: &str,
        (provider, source): (&str, &Value),
    ) -> Value {
        let mut slice = source.clone();
        slice["apiVersion"] = ENDPOINT_SLICE.api_version.into();
        slice["kind"] = ENDPOINT_SLICE.kind.into();
        slice["metadata"] =
            build_metadata(service, format!("{prefix}{provider}.{}", source.name()));
        for (key, value) in [
            (OWNER_LABEL, self.hub_id),
            (SERVICE_NAME_LABEL, target),
            (SOURCE_CLUSTER_LABEL, provider),
            ("endpointslice.kubernetes.io/managed-by", "pennant.dev"),
        ] {
            set_metadata_entry(&mut slice, "labels", key, value);
        }
        slice
    }
}

fn build_metadata(service: &ObjectKey, name: String) -> Value {
    json!({
        "name": name,
        "namespace": service.namespace(),
        "annotations": {SHARED_SERVICE_ANNOTATION: service.name()},
    })
}

/// The key of the Service that the hub wrote `copy` for.
pub(crate) fn get_shared_service(copy: &Value) -> ObjectKey {
    let name = copy.get_annotation(SHARED_SERVICE_ANNOTATION);
    api::SERVICE.build_key(copy.namespace(), name.unwrap_or_default())
}

/// The Service that leads to the endpoints of the exported `service`, without ownership metadata.
pub(crate) fn build_derived_service(service: &ObjectKey, source_spec: &Value) -> Value {
    let mut name = format!("derived-{}", service.name());
    if name.len() > MAX_SERVICE_NAME_BYTES {
        name = format!("derived-{}", compute_digest(service.name()));
    }
    let mut spec = json!({"ports": list_ports(source_spec)});
    if source_spec["clusterIP"] == "None" {
        spec["clusterIP"] = "None".into();
    }
    let metadata = build_metadata(service, name);
    json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
}

pub(super) fn list_ports(service_spec: &Value) -> Vec<Value> {
    (as_items(&service_spec["ports"]).iter())
        .map(|port| select_fields(port, &["name", "port", "protocol", "appProtocol"]))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copy_has_ready_endpoints_and_is_withdrawn_only_for_a_known_reason() {
        let local = MemberEndpoints::from_object(
            &json!({
                "metadata": {"name": "db-1", "namespace": "shop", "labels": {SERVICE_NAME_LABEL: "db"}},
                "endpoints": [
                    {"addresses": ["10.0.0.1"], "hostname": "db-0", "nodeName": "a"},
                    {"addresses": ["10.0.0.2"], "conditions": {"ready": false}},
                ],
            }),
            "hub",
        );
        let key = api::SERVICE.build_key("shop", "db");
        let sharing = ServiceSharing {
            merged: Some(ServiceScope::default()),
            ..ServiceSharing::default()
        };
        let services = SharedServices::from([(key.clone(), sharing)]);
        let published = Arc::new(select_published_slices(&services, [&local].into_iter()));
        let plan_writes =
            |cluster, services: &SharedServices, provider: Option<_>, objects: &BTreeMap<_, _>| {
                let providers = &provider
                    .map(|slices| ("eu".to_owned(), slices))
                    .into_iter()
                    .collect();
                let view = &SharingView {
                    services: services.clone(),
                    has_unread_exports: false,
                };
                ConsumerState {
                    hub_id: "hub",
                    cluster,
                    view,
                    providers,
                }
                .plan_writes(objects.iter())
            };
        let current = Some(Some(published));
        assert_eq!(
            plan_writes("eu", &services, current.clone(), &BTreeMap::new()),
            []
        );
        let writes = plan_writes("us", &services, current.clone(), &BTreeMap::new());
        let [(_, EndpointWrite::Create(copy))] = &writes[..] else {
            unreachable!("{writes:?}")
        };
        let expected =
            json!([{"addresses": ["10.0.0.1"], "hostname": "db-0", "conditions": {"ready": true}}]);
        assert_eq!(copy["endpoints"], expected);
        assert_eq!(
            MemberEndpoints::from_object(copy, "other"),
            MemberEndpoints::Foreign
        );

        let stored = BTreeMap::from([(copy.to_key(), MemberEndpoints::from_object(copy, "hub"))]);
        let suspended = SharedServices::from([(
            key,
            ServiceSharing {
                is_suspended: true,
                ..ServiceSharing::default()
            },
        )]);
        let unshared = SharedServices::new();
        for (case, services, provider, expected_deletion_count) in [
            ("converged", &services, current.clone(), 0),
            ("provider unread", &services, Some(None), 0),
            (
                "provider read for other Services",
                &services,
                Some(Some(Arc::default())),
                0,
            ),
            ("invalid spec", &suspended, current.clone(), 0),
            ("provider lost", &services, None, 1),
            ("unshared", &unshared, current, 1),
        ] {
            let writes = plan_writes("us", services, provider, &stored);
            assert!(
                writes
                    .iter()
                    .all(|(_, write)| matches!(write, EndpointWrite::Delete { .. })),
                "{case}"
            );
            assert_eq!(writes.len(), expected_deletion_count, "{case}");
        }
    }

    #[test]
    fn derived_service_stays_while_exports_are_unread() {
        let metadata = json!({"name": "derived-db", "labels": {OWNER_LABEL: "hub"}});
        let derived = json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata});
        let stored = BTreeMap::from([(
            derived.to_key(),
            MemberEndpoints::from_object(&derived, "hub"),
        )]);
        for (has_unread_exports, expected_write_count) in [(true, 0), (false, 1)] {
            let view = &SharingView {
                has_unread_exports,
                ..SharingView::default()
            };
            let state = ConsumerState {
                hub_id: "hub",
                cluster: "us",
                view,
                providers: &ProviderSlices::new(),
            };
            assert_eq!(state.plan_writes(stored.iter()).len(), expected_write_count);
        }
    }
}
