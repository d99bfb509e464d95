//! Which objects on the hub are templates, and the one reason why an object is not propagated.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde_json::Value;

use super::{PlanContext, ResourceTemplate};
use crate::api;
use crate::api::binding::{BindingSpec, ResourceBinding, TargetCluster};
use crate::api::labels;
use crate::api::object::{ObjectExt, ObjectKey, format_truncated_list};
use crate::application::bundle::BUNDLE_LABEL;
use crate::propagation::interpreter;
pub(crate) use crate::propagation::interpreter::inert::HUB_ONLY_LABEL;
use crate::propagation::scheduler::CompiledPropagationPolicy;

pub(super) const BUILT_IN_NAMESPACES: [&str; 4] =
    ["default", "kube-system", "kube-public", "kube-node-lease"];
const RBAC_GROUP: &str = "rbac.authorization.k8s.io";
/// The field managers that create a cluster's bootstrap objects, and reconcile their content.
const BOOTSTRAP_MANAGERS: [&str; 3] = [
    "kube-apiserver",
    "api-priority-and-fairness-config-producer-v1",
    "kubeadm",
];
/// The field managers that create objects of their own, and also update users' objects.
const CONTROLLER_MANAGERS: [&str; 3] = ["kube-controller-manager", "kube-scheduler", "kubelet"];

/// Why an object is not a template, even if a selector matches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ExclusionReason {
    /// The kind configures the hub, or is Event or Lease.
    Kind,
    /// The object is, or is in, a namespace for Pennant's state and credentials.
    ReservedNamespace,
    /// The object is a Namespace that every cluster has.
    BuiltInNamespace,
    /// Kubernetes or Pennant created the object to run the hub.
    HubOwned,
    /// The object has the label [`HUB_ONLY_LABEL`].
    HubOnly,
    /// The object has the label [`labels::CLAIMED_BY`].
    ExternallyClaimed,
    /// The object is the parent of an ApplySet.
    ApplySetParent,
    /// The object is a Secret that stores a chunk of an application's bundle.
    Bundle,
    /// The object is a Helm release record.
    HelmRelease,
    /// The object is the Secret in a Cluster's `spec.secretRef`.
    MemberCredential,
}

impl ExclusionReason {
    /// The exclusion that follows from `object` alone. A stored object must have its
    /// `managedFields`.
    pub(crate) fn from_object(object: &Value) -> Option<Self> {
        let key = object.to_key();
        let is_namespace = api::NAMESPACE.matches_key(&key);
        let namespace = if is_namespace {
            key.name()
        } else {
            key.namespace()
        };
        Some(if !interpreter::is_propagatable_kind(key.group_kind()) {
            Self::Kind
        } else if is_reserved_namespace(namespace) {
            Self::ReservedNamespace
        } else if is_namespace && BUILT_IN_NAMESPACES.contains(&namespace) {
            Self::BuiltInNamespace
        } else if is_written_by_control_plane(object)
            || is_installed_by_pennant(object)
            || has_reserved_name(&key)
        {
            Self::HubOwned
        } else if object.get_label(HUB_ONLY_LABEL) == Some("true") {
            Self::HubOnly
        } else if object.get_label(labels::CLAIMED_BY).is_some() {
            Self::ExternallyClaimed
        } else if is_secret_or_config_map(&key) && object.get_label(labels::APPLY_SET_ID).is_some()
        {
            Self::ApplySetParent
        } else if api::SECRET.matches_key(&key) && object.get_label(BUNDLE_LABEL).is_some() {
            Self::Bundle
        } else if is_secret_or_config_map(&key) && is_helm_release(object) {
            Self::HelmRelease
        } else {
            return None;
        })
    }

    /// Whether a selector or a dependency that names the object still propagates it.
    pub(crate) fn is_selectable_by_name(self) -> bool {
        matches!(self, Self::HelmRelease | Self::MemberCredential)
    }
}

impl fmt::Display for ExclusionReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kind => f.write_str("objects of this kind are never propagated"),
            Self::ReservedNamespace => {
                f.write_str("the namespace is reserved for the hub's state and credentials")
            }
            Self::BuiltInNamespace => {
                f.write_str("the Namespace is built in, and exists on every cluster")
            }
            Self::HubOwned => f.write_str("the object belongs to the hub's control plane"),
            Self::HubOnly => write!(f, "the object has the label {HUB_ONLY_LABEL}=true"),
            Self::ExternallyClaimed => write!(f, "the object has the label {}", labels::CLAIMED_BY),
            Self::ApplySetParent => f.write_str("the object is the parent of an ApplySet"),
            Self::Bundle => f.write_str("the Secret stores the bundle of an application"),
            Self::HelmRelease => {
                f.write_str("the object is a Helm release record that no policy selects by name")
            }
            Self::MemberCredential => {
                f.write_str("the Secret is a member credential that no policy selects by name")
            }
        }
    }
}

fn is_reserved_namespace(namespace: &str) -> bool {
    [
        labels::SYSTEM_NAMESPACE,
        labels::CLUSTER_NAMESPACE,
        "karmada-system",
    ]
    .contains(&namespace)
        || namespace.starts_with("karmada-es-")
}

fn is_secret_or_config_map(key: &ObjectKey) -> bool {
    api::SECRET.matches_key(key) || api::CONFIG_MAP.matches_key(key)
}

fn is_helm_release(object: &Value) -> bool {
    object["type"] == "helm.sh/release.v1"
        || (object.get_label("owner") == Some("helm")
            && object.name().starts_with("sh.helm.release.v1."))
}

/// The `managedFields` entries of `object`, without those of subresources.
fn iter_main_resource_entries(object: &Value) -> impl Iterator<Item = &Value> {
    object
        .iter_managed_fields()
        .filter(|entry| entry["subresource"].is_null())
}

/// Whether a `managedFields` entry owns a field outside `metadata`.
fn has_content_fields(entry: &Value) -> bool {
    entry["fieldsV1"]
        .as_object()
        .is_some_and(|fields| fields.keys().any(|field| field != "f:metadata"))
}

fn is_written_by_control_plane(object: &Value) -> bool {
    let is_one_of = |managers: &[&str], entry: &Value| {
        managers.iter().any(|manager| entry["manager"] == *manager)
    };
    if iter_main_resource_entries(object).next().is_none() {
        return !object.get_metadata_field("uid").is_empty() && has_bootstrap_metadata(object);
    }
    // The API server also labels a user's token Secret on use, so metadata ownership is not enough.
    iter_main_resource_entries(object)
        .any(|entry| is_one_of(&BOOTSTRAP_MANAGERS, entry) && has_content_fields(entry))
        || iter_main_resource_entries(object).all(|entry| is_one_of(&CONTROLLER_MANAGERS, entry))
}

/// The fallback for a stored object without `managedFields`, as kubectl prints it. Less reliable:
/// add-ons such as CoreDNS put the bootstrapping label on their own roles.
fn has_bootstrap_metadata(object: &Value) -> bool {
    object.get_label("kubernetes.io/bootstrapping").is_some()
        || object.get_label("kube-aggregator.kubernetes.io/automanaged").is_some()
        || object.get_label("ipaddress.kubernetes.io/managed-by").is_some()
        || object.get_annotation("apf.kubernetes.io/autoupdate-spec").is_some()
// The ServiceAccount controller sets no field, so it has no `managedFields` entry.
        || (object.is_group_kind("", "ServiceAccount") && object.name() == "default")
}

/// `pennant apply` has the same field manager as the hub, so only the metadata identifies these.
fn is_installed_by_pennant(object: &Value) -> bool {
    let name = object.name();
    let is_labelled = object.get_label("app.kubernetes.io/managed-by") == Some("pennant");
    // A manifest that was exported from a member has both the hash and the binding annotation.
    let has_install_hash = object.get_annotation(labels::HASH).is_some()
        && object.get_annotation(labels::BINDING).is_none();
    let is_in_hub_group = name.ends_with(".karmada.io") || name.ends_with(".apps.kubeblocks.io");
    object.namespace().is_empty()
        && (name.ends_with(".pennant.dev")
            || (is_labelled && (has_install_hash || is_in_hub_group)))
}

/// Whether `key` is hub-owned regardless of its field manager, so that offline previews match the
/// hub.
fn has_reserved_name(key: &ObjectKey) -> bool {
    let name = key.name();
    match (key.group_kind().group.as_str(), key.kind(), key.namespace()) {
        ("", "Service" | "Endpoints", "default")
        | ("discovery.k8s.io", "EndpointSlice", "default") => name == "kubernetes",
        ("", "Secret", "kube-system") => name.starts_with("bootstrap-token-"),
        ("", "ConfigMap", "kube-public") if name == "cluster-info" => true,
        ("", "ConfigMap", _) => name == "kube-root-ca.crt",
        // The chart's init container applies `pennant-hub` as a user would.
        (RBAC_GROUP, "ClusterRole", _) => {
            ["cluster-admin", "admin", "edit", "view", "pennant-hub"].contains(&name)
        }
        (RBAC_GROUP, "ClusterRoleBinding", _) => ["cluster-admin", "pennant-hub"].contains(&name),
        _ => false,
    }
}

/// The `apiVersion` of the last write to the content of `object`, if it was read in another.
pub(super) fn find_source_version(object: &Value) -> Option<Box<str>> {
    let latest_entry = iter_main_resource_entries(object)
        .filter(|entry| has_content_fields(entry))
        .max_by_key(|entry| entry["time"].as_str())?;
    latest_entry["apiVersion"]
        .as_str()
        .filter(|version_rank| *version_rank != object.api_version())
        .map(Box::from)
}

/// Why no propagation policy claims an object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum UnclaimedReason {
    /// The object does not exist on the hub.
    NotFound,
    /// The object is not a template.
    Excluded(ExclusionReason),
    /// Only invalid policies select the object. The key is that of the first.
    InvalidPolicy(ObjectKey),
    /// No selector matches the object.
    Unmatched,
}

impl UnclaimedReason {
    /// The clusters whose member objects are suspended, given the `prior` binding and its
    /// `targets`.
    pub(super) fn compute_suspended_targets(
        &self,
        prior: &BindingSpec,
        mut targets: Vec<TargetCluster>,
    ) -> Vec<TargetCluster> {
        match self {
            // Only this label requests the removal of the member objects.
            Self::Excluded(ExclusionReason::HubOnly) => targets.clear(),
            Self::Excluded(ExclusionReason::ExternallyClaimed) => {}
            // An excluded object has no dependents, which would delete it where it is only a
            // dependency.
            Self::Excluded(_) => {
                targets.extend(prior.required_on.iter().map(|name| TargetCluster {
                    name: name.clone(),
                    replicas: None,
                }));
                targets.sort_by(|a, b| a.name.cmp(&b.name));
                targets.dedup_by(|a, b| a.name == b.name);
            }
            Self::NotFound | Self::InvalidPolicy(_) | Self::Unmatched => {}
        }
        targets
    }
}

impl fmt::Display for UnclaimedReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotFound => f.write_str("the object does not exist on the hub"),
            Self::Excluded(exclusion) => exclusion.fmt(f),
            Self::InvalidPolicy(policy) => write!(f, "{policy} selects the object and is invalid"),
            Self::Unmatched => f.write_str("no propagation policy selects the object"),
        }
    }
}

/// Why a propagation policy does not claim an object that it selects.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PolicySkipReason {
    /// The object is not a template.
    Excluded(ExclusionReason),
    /// This other policy claims the object.
    ClaimedBy(ObjectKey),
}

impl fmt::Display for PolicySkipReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Excluded(exclusion) => exclusion.fmt(f),
            Self::ClaimedBy(policy) => write!(f, "{policy} claims the object"),
        }
    }
}

impl PlanContext {
    /// The policies other than `claimant` that select `template`, each with its skip reason.
    pub(crate) fn find_skipped_policies(
        &self,
        template: &ResourceTemplate,
        claimant: Option<&ObjectKey>,
    ) -> Vec<(&CompiledPropagationPolicy, PolicySkipReason)> {
        let skip_reason = claimant
            .cloned()
            .map(PolicySkipReason::ClaimedBy)
            .or_else(|| {
                self.find_exclusion(template)
                    .map(PolicySkipReason::Excluded)
            });
        let Some(skip_reason) = skip_reason else {
            return Vec::new();
        };
        let matching_policies = self
            .propagation_policies
            .list_matching_policies(template.as_selector_target())
            .into_iter();
        matching_policies
            .filter(|policy| Some(&policy.key) != claimant)
            .map(|policy| (&**policy, skip_reason.clone()))
            .collect()
    }

    /// Why `template` is excluded, regardless of selectors.
    pub(crate) fn find_exclusion(&self, template: &ResourceTemplate) -> Option<ExclusionReason> {
        let key = &template.key;
        let mut credentials = self
            .clusters
            .iter()
            .filter_map(|cluster| cluster.spec.secret_ref.as_ref());
        template.exclusion.or_else(|| {
            let is_credential = api::SECRET.matches_key(key)
                && credentials
                    .any(|secret| secret.name == key.name() && secret.namespace == key.namespace());
            is_credential.then_some(ExclusionReason::MemberCredential)
        })
    }

    /// The policy that claims `template`, or why none does. `current_policy` is the previous
    /// claimant.
    pub(crate) fn find_claiming_policy(
        &self,
        template: &ResourceTemplate,
        current_policy: Option<&ObjectKey>,
    ) -> Result<&Arc<CompiledPropagationPolicy>, UnclaimedReason> {
        let selector_target = template.as_selector_target();
        match self.find_exclusion(template) {
            None => self
                .propagation_policies
                .match_policy(selector_target, current_policy)
                .ok_or_else(|| {
                    let matching_policies = self
                        .propagation_policies
                        .list_matching_policies(selector_target);
                    matching_policies
                        .first()
                        .map_or(UnclaimedReason::Unmatched, |policy| {
                            UnclaimedReason::InvalidPolicy(policy.key.clone())
                        })
                }),
            Some(exclusion) if exclusion.is_selectable_by_name() => self
                .propagation_policies
                .match_policy_by_name(selector_target, current_policy)
                .ok_or(UnclaimedReason::Excluded(exclusion)),
            Some(exclusion) => Err(UnclaimedReason::Excluded(exclusion)),
        }
    }

    /// Explains why an object has no binding. `template` is `None` if the object does not exist.
    pub(crate) fn describe_missing_binding(&self, template: Option<&ResourceTemplate>) -> String {
        let Some(template) = template else {
            return UnclaimedReason::NotFound.to_string();
        };
        match self.find_claiming_policy(template, None) {
            Ok(policy) => format!(
                "{} selects the object, and the hub has not stored its binding yet",
                policy.key
            ),
            Err(_) if template.is_auto_propagated() => {
                "the hub has not stored the object's binding yet".to_owned()
            }
            Err(unclaimed) => unclaimed.to_string(),
        }
    }

    /// One line for each policy and exclusion reason, for the selected and excluded `templates`.
    pub(crate) fn summarize_exclusions<'a>(
        &self,
        templates: impl IntoIterator<Item = &'a ResourceTemplate>,
    ) -> Vec<String> {
        let mut groups: BTreeMap<(&ObjectKey, ExclusionReason), Vec<&ObjectKey>> = BTreeMap::new();
        for template in templates {
            let Err(UnclaimedReason::Excluded(exclusion)) =
                self.find_claiming_policy(template, None)
            else {
                continue;
            };
            // A wildcard selector is not expected to propagate these.
            if matches!(
                exclusion,
                ExclusionReason::Kind | ExclusionReason::ApplySetParent
            ) {
                continue;
            }
            if let Some(policy) = self
                .propagation_policies
                .list_matching_policies(template.as_selector_target())
                .into_iter()
                .next()
            {
                groups
                    .entry((&policy.key, exclusion))
                    .or_default()
                    .push(&template.key);
            }
        }
        let format_line =
            |((policy, exclusion), keys): ((&ObjectKey, ExclusionReason), Vec<&ObjectKey>)| {
                format!(
                    "{policy} selects and does not propagate {}: {exclusion}",
                    format_truncated_list(keys.into_iter(), 1)
                )
            };
        groups.into_iter().map(format_line).collect()
    }

    /// Selects the version to plan among `versions`, which are one object at different
    /// `apiVersion`s.
    pub(crate) fn select_template_version<'a>(
        &self,
        versions: &'a [ResourceTemplate],
        binding: Option<&ResourceBinding>,
    ) -> Option<&'a ResourceTemplate> {
        if versions.len() < 2 {
            return versions.first();
        }
        let current_policy = binding.and_then(|binding| binding.get_policy_key());
        let current_claimant = current_policy
            .as_ref()
            .and_then(|key| self.propagation_policies.get(key));
        versions.iter().max_by_key(|candidate| {
            let selector_target = candidate.as_selector_target();
            let claimant = self
                .find_claiming_policy(candidate, current_policy.as_ref())
                .ok();
            let keeps_claim = claimant.map(|policy| &policy.key) == current_policy.as_ref();
            let preempts = !keeps_claim
                && current_claimant.is_some_and(|current_claimant| {
                    current_claimant.matches_target(selector_target)
                });
            let precedence = claimant.map(|policy| policy.get_precedence(selector_target));
            let is_bound = binding.is_some_and(|binding| {
                binding.spec.resource.object.api_version == candidate.api_version
            });
            // A selector with no version selects the version in which the object was written.
            let follows_source =
                claimant.is_some_and(|policy| policy.matches_all_api_versions(selector_target));
            let version_rank = (
                is_bound && !follows_source,
                precedence,
                candidate.source_version.is_none() && follows_source,
                is_bound,
                &candidate.api_version,
            );
            (claimant.is_some(), preempts, keeps_claim, version_rank)
        })
    }
}

#[cfg(test)]
mod tests;
