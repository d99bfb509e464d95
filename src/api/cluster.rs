//! Cluster: the connection parameters and observed status of a member cluster.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::binding::{ListInterner, SharedList, SharedListItem};
use super::condition::{self, Condition};
use super::gateway::REGISTRATION_ANNOTATION;
use super::node_pool::NodePool;
use super::{FieldError, ValidationErrors, decode_field, decode_field_strictly, is_default};
use crate::api::object::ObjectExt;
use crate::api::quantity::Quantity;

/// A member cluster.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cluster {
    /// The Cluster's name.
    pub(crate) name: String,
    /// The labels that cluster affinities match.
    pub(crate) labels: BTreeMap<String, String>,
    /// The annotations, which override variables can read.
    pub(crate) annotations: BTreeMap<String, String>,
    /// The spec, with `zone` moved into `zones` if that was empty.
    pub(crate) spec: ClusterSpec,
    /// The observed status. Empty offline, unless the manifest has one.
    pub(crate) status: ClusterStatus,
    /// The unallocated resources in `status.resourceSummary`, cached for capacity-based scheduling.
    pub(crate) free_resources: Option<Vec<(String, f64)>>,
    /// The result of [`get_agent_id`].
    pub(crate) agent_id: Option<String>,
}

/// The id in the certificate of the only agent that `cluster` accepts. It changes if the Cluster is
/// re-created or registered again. `None` for a push member and during deletion.
pub(crate) fn get_agent_id(cluster: &Value) -> Option<String> {
    let registration_id = cluster.get_annotation(REGISTRATION_ANNOTATION)?;
    (cluster["spec"]["syncMode"] == "Pull" && !cluster.is_deleting())
        .then(|| format!("{}/{registration_id}", cluster.get_metadata_field("uid")))
}

impl Cluster {
    /// Decodes and validates a Cluster. `spec.apiEndpoint` is optional, because previews do not
    /// connect.
    pub fn from_object(object: &Value) -> Result<Self, ValidationErrors> {
        let mut spec: ClusterSpec = decode_field_strictly(object, "spec")?;
        if spec.zones.is_empty() && !spec.zone.is_empty() {
            spec.zones.push(std::mem::take(&mut spec.zone));
        }
        let (status, _) = decode_field::<ClusterStatus>(object, "status")?;
        let cluster = Self {
            name: object.name().to_owned(),
            labels: decode_metadata_map(object, "labels")?,
            annotations: decode_metadata_map(object, "annotations")?,
            spec,
            free_resources: status
                .resource_summary
                .as_ref()
                .map(ResourceSummary::compute_free_resources),
            status,
            agent_id: get_agent_id(object),
        };
        ValidationErrors::ensure_empty(cluster.validate_fields())?;
        Ok(cluster)
    }

    /// Whether the Ready condition is True. `None` before the first probe, and offline.
    pub fn get_readiness(&self) -> Option<bool> {
        condition::find_condition(&self.status.conditions, condition::READY).map(Condition::is_true)
    }

    /// Whether the Ready condition is True.
    pub(crate) fn is_ready(&self) -> bool {
        self.get_readiness() == Some(true)
    }

    /// Whether the Ready condition exists and is not True. A cluster that has not been probed is
    /// neither ready nor not ready.
    pub(crate) fn is_not_ready(&self) -> bool {
        self.get_readiness() == Some(false)
    }

    /// Whether the member serves `kind` at `api_version`. `None` if there is no discovery data.
    pub(crate) fn serves_kind(&self, api_version: &str, kind: &str) -> Option<bool> {
        let served_apis = &self.status.api_enablements;
        let has_kind =
            |api: &ApiEnablement| api.resources.iter().any(|resource| resource.kind == kind);
        (!served_apis.is_empty()).then(|| {
            served_apis
                .iter()
                .any(|api| api.group_version == api_version && has_kind(api))
        })
    }

    fn validate_fields(&self) -> Vec<FieldError> {
        let mut errors = Vec::new();
        let is_label_char = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        let name = &self.name;
        if !(1..=48).contains(&name.len())
            || !name.chars().all(is_label_char)
            || name.starts_with('-')
            || name.ends_with('-')
        {
            errors.push(FieldError::new(
                "metadata.name",
                "must be a DNS label of at most 48 characters",
            ));
        }
        if !self.spec.proxy_header.is_empty()
            && (!self.spec.proxy_url.starts_with("http")
                || self.spec.build_proxy_headers().is_none())
        {
            let message =
                "requires an http or https spec.proxyURL, and valid header names and values";
            errors.push(FieldError::new("spec.proxyHeader", message));
        }
        let endpoint = &self.spec.api_endpoint;
        if !endpoint.is_empty()
            && (!is_url_with_scheme(endpoint, &["https", "http"])
                || endpoint.contains(['@', '?', '#']))
        {
            errors.push(FieldError::new(
                "spec.apiEndpoint",
                "must be a URL with a host and no user, query or fragment",
            ));
        }
        if !self.spec.proxy_url.is_empty()
            && !is_url_with_scheme(&self.spec.proxy_url, &["http", "https", "socks5"])
        {
            errors.push(FieldError::new(
                "spec.proxyURL",
                "must be an http, https or socks5 URL",
            ));
        }
        errors
    }
}

impl ClusterSpec {
    /// `None` if a name or a value of `proxy_header` is invalid.
    pub(crate) fn build_proxy_headers(&self) -> Option<http::HeaderMap> {
        let pairs = self
            .proxy_header
            .iter()
            .flat_map(|(name, values)| values.split(',').map(move |value| (name, value.trim())));
        let mut headers = http::HeaderMap::new();
        for (name, value) in pairs {
            headers
                .try_append(name.parse::<http::HeaderName>().ok()?, value.parse().ok()?)
                .ok()?;
        }
        Some(headers)
    }
}

fn decode_metadata_map(
    object: &Value,
    field: &str,
) -> Result<BTreeMap<String, String>, ValidationErrors> {
    let (map, _) = decode_field(&object["metadata"], field)
        .map_err(|error| FieldError::new(format!("metadata.{}", error.field), error.message))?;
    Ok(map)
}

fn is_url_with_scheme(text: &str, schemes: &[&str]) -> bool {
    text.parse::<http::Uri>().is_ok_and(|url| {
        url.host().is_some()
            && url
                .scheme_str()
                .is_some_and(|scheme| schemes.contains(&scheme))
    })
}

/// The connection parameters and topology of a member cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ClusterSpec {
    /// The UID of the member's `kube-system` namespace. If set, the hub does not write to a cluster
    /// with a different UID.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) id: String,
    /// Push: the hub connects to `apiEndpoint`. Pull: an agent on the member connects to the hub's
    /// gateway, and the fields that describe an endpoint or a credential are ignored.
    #[serde(default)]
    pub(crate) sync_mode: SyncMode,
    /// The URL of the member's API server.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) api_endpoint: String,
    /// The name to verify in the member's TLS certificate, if it is not the host of `apiEndpoint`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) tls_server_name: String,
    /// A Secret on the hub with the keys `token` and `caBundle`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) secret_ref: Option<SecretRef>,
    /// The namespaces and kinds that `pennant join` or `pennant register` granted access to. The
    /// hub accesses no others.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "rights")]
    pub(crate) access_scope: AccessScope,
    /// Accepted and ignored: the hub does not use impersonation.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) impersonator_secret_ref: Option<SecretRef>,
    /// Skips verification of the member's TLS certificate.
    #[serde(
        default,
        rename = "insecureSkipTLSVerification",
        skip_serializing_if = "is_default"
    )]
    pub(crate) insecure_skip_tls_verification: bool,
    /// The URL of an http, https or socks5 proxy.
    #[serde(default, rename = "proxyURL", skip_serializing_if = "is_default")]
    pub(crate) proxy_url: String,
    /// Headers of the CONNECT request to `proxyURL`. A comma separates the values of one header.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) proxy_header: BTreeMap<String, String>,
    /// The cloud provider, for affinities and spread constraints.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) provider: String,
    /// The region, for affinities and spread constraints.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) region: String,
    /// A single zone, used if `zones` is empty.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) zone: String,
    /// The zones, for affinities and spread constraints.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) zones: Vec<String>,
    /// Taints that prevent scheduling of, or evict, templates without a matching toleration.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) taints: Vec<Taint>,
    /// Accepted and ignored: available capacity is computed from `status.resourceSummary`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) resource_models: Vec<Value>,
}

/// The namespaces and kinds that the hub may access on a member. The member's RBAC enforces them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct AccessScope {
    /// The accessible namespaces. Empty means all namespaces.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) namespaces: Vec<String>,
    /// The accessible resources, such as `deployments.apps`. Empty means all kinds, or all
    /// namespaced kinds if `namespaces` is set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) kinds: Vec<String>,
}

impl AccessScope {
    /// Whether the hub may access `namespace`.
    pub(crate) fn includes_namespace(&self, namespace: &str) -> bool {
        self.namespaces.is_empty() || self.namespaces.iter().any(|allowed| allowed == namespace)
    }
}

/// Which side opens the connection between the hub and the member.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum SyncMode {
    /// The hub connects to the member's API server.
    #[default]
    Push,
    /// An agent on the member connects to the hub's gateway.
    Pull,
}

/// A reference to a Secret on the hub.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct SecretRef {
    /// The Secret's namespace.
    pub(crate) namespace: String,
    /// The Secret's name.
    pub(crate) name: String,
}

/// Prevents scheduling of, or evicts, templates without a matching toleration.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Taint {
    /// The key that tolerations match.
    pub(crate) key: String,
    /// The value that tolerations with the Equal operator match.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) value: String,
    /// The effect on templates without a matching toleration.
    pub(crate) effect: TaintEffect,
    /// The time from which `tolerationSeconds` is measured. The hub sets it on a NoExecute taint if
    /// it is unset.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) time_added: Option<Timestamp>,
}

impl Taint {
    /// Creates a taint without `value` and `time_added`.
    pub(crate) fn new(key: &str, effect: TaintEffect) -> Self {
        Self {
            key: key.to_owned(),
            value: String::new(),
            effect,
            time_added: None,
        }
    }
}

/// The effect of a taint on templates that do not tolerate it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum TaintEffect {
    /// No new template is scheduled to the cluster.
    NoSchedule,
    /// No effect on scheduling, as in Karmada.
    PreferNoSchedule,
    /// No new template is scheduled to the cluster, and existing templates are evicted.
    NoExecute,
}

/// The last observed status of a member cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ClusterStatus {
    /// The API server's version.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) kubernetes_version: String,
    /// The kinds that the member serves, sorted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) api_enablements: SharedList<ApiEnablement>,
    /// The Ready and Watching conditions. Watching is False while the hub cannot watch some kind on
    /// the member.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) conditions: Vec<Condition>,
    /// The time of the member's last response. Present only while the member is not ready.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) last_seen_time: Option<Timestamp>,
    /// Node counts. Collected only while a placement or a quota requires them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) node_summary: Option<NodeSummary>,
    /// Resource capacity. Collected only while a placement or a quota requires it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) resource_summary: Option<ResourceSummary>,
    /// Orphaned objects: owned by this hub but no longer propagated. `pennant prune` lists and
    /// deletes them.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "leftBehind")]
    pub(crate) orphaned_resources: Vec<OrphanedResources>,
    /// The kinds whose watch on the member is failing, so that their reported health may be stale.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) unwatched_kinds: Vec<String>,
    /// An arbitrary value that the hub writes to confirm that its watch of Clusters is current.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) sync_marker: String,
}

/// The served kinds of one API group and version.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ApiEnablement {
    /// The API group and version, as in `apiVersion`.
    pub(crate) group_version: String,
    /// The served resources.
    #[serde(default)]
    pub(crate) resources: Vec<ApiResource>,
}

impl SharedListItem for ApiEnablement {
    fn get_interner() -> &'static Mutex<ListInterner<Self>> {
        static INTERNER: LazyLock<Mutex<ListInterner<ApiEnablement>>> =
            LazyLock::new(Mutex::default);
        &INTERNER
    }
}

/// A resource that a member serves.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub(crate) struct ApiResource {
    /// The plural resource name in URL paths.
    pub(crate) name: String,
    /// The `kind` of the resource's objects.
    pub(crate) kind: String,
    /// Whether the resource's objects have no namespace.
    #[serde(default, rename = "clusterScoped", skip_serializing_if = "is_default")]
    pub(crate) cluster_scoped: bool,
    /// For a namespaced custom resource, the verbs that the member's `admin` role has on it. They
    /// limit what an Application can render.
    #[serde(default, rename = "adminVerbs", skip_serializing_if = "is_default")]
    pub(crate) admin_verbs: Vec<String>,
}

/// The node counts of a member cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct NodeSummary {
    /// The total number of nodes.
    #[serde(default)]
    pub(crate) total_num: i32,
    /// The number of ready nodes.
    #[serde(default)]
    pub(crate) ready_num: i32,
}

/// Quantities by resource name, such as `cpu` or `pods`.
pub(crate) type ResourceQuantities = BTreeMap<String, Quantity>;

/// The resource capacity of a member cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct ResourceSummary {
    /// The allocatable resources of all nodes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) allocatable: ResourceQuantities,
    /// The resource requests of unscheduled pods.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) allocating: ResourceQuantities,
    /// The resource requests of scheduled pods.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) allocated: ResourceQuantities,
    /// The free resources of the nodes. Without it, only the sums above are compared.
    #[serde(default, rename = "nodePools", skip_serializing_if = "is_default")]
    pub(crate) node_pools: Option<Arc<Vec<NodePool>>>,
}

impl ResourceSummary {
    /// Computes `allocatable - allocated - allocating` for each allocatable resource.
    pub(crate) fn compute_free_resources(&self) -> Vec<(String, f64)> {
        let compute_free = |(name, allocatable): (&String, &Quantity)| {
            let requested = [&self.allocated, &self.allocating]
                .map(|requests| requests.get(name).copied().unwrap_or_default());
            (
                name.clone(),
                (*allocatable - requested[0] - requested[1]).to_f64(),
            )
        };
        self.allocatable.iter().map(compute_free).collect()
    }
}

/// The orphaned objects of one kind on a member cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct OrphanedResources {
    /// The objects' API group and version.
    pub(crate) api_version: String,
    /// The objects' kind.
    pub(crate) kind: String,
    /// The number of orphaned objects.
    pub(crate) count: usize,
    /// A truncated list of the objects, as `namespace/name`.
    pub(crate) names: Vec<String>,
}

crate::api::impl_display_as_serialized!(TaintEffect);
