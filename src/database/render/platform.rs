//! Adapts a database to its member's platform: the DNS domain, the user ID and resource quotas.

use k8s_openapi::api::core::v1::{PodSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde_json::Value;

use super::admission::format_annotation_path;
use super::spec::{canonicalize_quantities, parse_quantity};
use super::{labels, pod};
use crate::api::FieldError;
use crate::api::object::ObjectExt;

/// The cluster DNS domain of a database without [`labels::CLUSTER_DOMAIN`].
pub(crate) const DEFAULT_CLUSTER_DOMAIN: &str = "cluster.local";
/// With the longest pod, Service and namespace names, a host name then has at most 253 characters.
const MAX_DOMAIN_LENGTH: usize = 63;
/// The largest requests of a container that runs beside or for the database server.
const MAX_AUXILIARY_REQUESTS: [(&str, &str); 2] = [("cpu", "100m"), ("memory", "128Mi")];

/// Returns the cluster DNS domain of the member for which `database` is rendered.
pub(super) fn get_cluster_domain(database: &Value) -> &str {
    database
        .get_annotation(labels::CLUSTER_DOMAIN)
        .unwrap_or(DEFAULT_CLUSTER_DOMAIN)
}

/// The value of [`labels::RUN_AS_USER`].
#[derive(Clone, Copy)]
enum UserAssignment {
    /// An admission controller assigns the IDs, as on OpenShift.
    Platform,
    Fixed(i64),
}

fn parse_user_assignment(text: &str) -> Option<UserAssignment> {
    if text == "platform" {
        return Some(UserAssignment::Platform);
    }
    let id = text.parse::<i32>().ok().filter(|id| *id > 0)?;
    Some(UserAssignment::Fixed(id.into()))
}

/// Templates put the domain into scripts, so it has no character that a shell interprets.
fn is_valid_domain(domain: &str) -> bool {
    let is_valid_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label
                .chars()
                .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
    };
    domain.len() <= MAX_DOMAIN_LENGTH && domain.split('.').all(is_valid_label)
}

pub(super) fn validate_platform_annotations(database: &Value) -> Vec<FieldError> {
    let mut errors = Vec::new();
    if !is_valid_domain(get_cluster_domain(database)) {
        errors.push(FieldError::new(
            format_annotation_path(labels::CLUSTER_DOMAIN),
            format!(
                "must be a lower-case DNS name of at most {MAX_DOMAIN_LENGTH} characters, such as \
                 {DEFAULT_CLUSTER_DOMAIN}"
            ),
        ));
    }
    if let Some(text) = database.get_annotation(labels::RUN_AS_USER)
        && parse_user_assignment(text).is_none()
    {
        errors.push(FieldError::new(
            format_annotation_path(labels::RUN_AS_USER),
            format!("must be \"platform\" or a user ID from 1 to {}", i32::MAX),
        ));
    }
    errors
}

/// Replaces the user and group IDs of `pod` and its containers, if `database` assigns them.
pub(super) fn assign_user(pod: &mut PodSpec, database: &Value) {
    let assignment = database
        .get_annotation(labels::RUN_AS_USER)
        .and_then(parse_user_assignment);
    let id = match assignment {
        None => return,
        Some(UserAssignment::Platform) => None,
        Some(UserAssignment::Fixed(id)) => Some(id),
    };
    let context = pod.security_context.get_or_insert_default();
    (context.run_as_user, context.run_as_group, context.fs_group) = (id, id, id);
    let containers = pod::iter_containers_mut(pod);
    for context in containers.filter_map(|container| container.security_context.as_mut()) {
        (context.run_as_user, context.run_as_group) = (None, None);
    }
}

/// Returns the resources of a Job, a sidecar or a controller of the container with the resources
/// `main`. They name the same quantities, so a ResourceQuota that admits one admits the other.
pub(crate) fn derive_auxiliary_resources(main: &ResourceRequirements) -> ResourceRequirements {
    let mut resources = ResourceRequirements::default();
    for (name, max_request) in MAX_AUXILIARY_REQUESTS {
        let [request, limit] = [&main.requests, &main.limits]
            .map(|quantities| quantities.as_ref()?.get(name).cloned());
        // Kubernetes defaults a request to the limit.
        if let Some(request) = request.or_else(|| limit.clone()) {
            let request = std::cmp::min_by_key(request, Quantity(max_request.into()), |quantity| {
                parse_quantity(quantity).map(|amount| amount.to_millis())
            });
            let requests = resources.requests.get_or_insert_default();
            requests.insert(name.into(), request);
        }
        if let Some(limit) = limit {
            let limits = resources.limits.get_or_insert_default();
            limits.insert(name.into(), limit);
        }
    }
    canonicalize_quantities(&mut resources.limits);
    canonicalize_quantities(&mut resources.requests);
    resources
}

/// Implements `pennant.inheritResources`: removes the zero limits, which a LimitRange with a
/// minimum rejects, and gives each container that has no other resources those of container 0.
pub(super) fn inherit_resources(pod: &mut PodSpec) {
    let containers = pod::iter_containers_mut(pod);
    for resources in containers.filter_map(|container| container.resources.as_mut()) {
        if let Some(limits) = &mut resources.limits {
            limits.retain(|_, quantity| quantity.0 != "0");
        }
        resources.limits.take_if(|limits| limits.is_empty());
    }
    let inherited = derive_pod_auxiliary_resources(pod);
    for container in pod::iter_containers_mut(pod) {
        let resources = container.resources.get_or_insert_default();
        if *resources == ResourceRequirements::default() {
            resources.clone_from(&inherited);
        }
    }
}

/// Applies [`derive_auxiliary_resources`] to container 0 of `pod`.
pub(super) fn derive_pod_auxiliary_resources(pod: &PodSpec) -> ResourceRequirements {
    pod.containers
        .first()
        .and_then(|container| container.resources.as_ref())
        .map(derive_auxiliary_resources)
        .unwrap_or_default()
}
