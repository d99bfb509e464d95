//! The order of a build's output, and `sortOptions`.

use super::directory::KustomizationDirectory;
use super::resource::{KustomizeResource, ResourceId};
use super::spec::{KindOrder, SortOptions, SortOrder};
use crate::manifest::ManifestError;

const DEFAULT_ORDER_FIRST: &str = "Namespace ResourceQuota StorageClass CustomResourceDefinition \
    ServiceAccount PodSecurityPolicy Role ClusterRole RoleBinding ClusterRoleBinding ConfigMap \
    Secret Endpoints Service LimitRange PriorityClass PersistentVolume PersistentVolumeClaim \
    Deployment StatefulSet CronJob PodDisruptionBudget";
const DEFAULT_ORDER_LAST: &str = "MutatingWebhookConfiguration ValidatingWebhookConfiguration";

/// Sorts `resources` by the `sortOptions` of the top-level `directory`. Those of bases are ignored.
pub(crate) fn sort_resources(
    directory: &KustomizationDirectory<'_>,
    resources: &mut [KustomizeResource],
) -> Result<(), ManifestError> {
    let split_kinds = |kinds: &str| kinds.split(' ').map(str::to_owned).collect();
    let default_order = KindOrder {
        order_first: split_kinds(DEFAULT_ORDER_FIRST),
        order_last: split_kinds(DEFAULT_ORDER_LAST),
    };
    let kind_order = match &directory.spec.sort_options {
        None => &default_order,
        Some(SortOptions {
            order,
            legacy_sort_options,
        }) => match (order, legacy_sort_options) {
            (Some(SortOrder::Legacy), kind_order) => kind_order.as_ref().unwrap_or(&default_order),
            (Some(SortOrder::Fifo), None) => return Ok(()),
            (Some(SortOrder::Fifo), Some(_)) => {
                return Err(directory
                    .create_error("sortOptions.legacySortOptions", "requires `order: legacy`"));
            }
            (None, _) => {
                return Err(directory.create_error("sortOptions.order", "must be legacy or fifo"));
            }
        },
    };
    resources.sort_by_cached_key(|resource| compute_sort_key(&resource.id, kind_order));
    Ok(())
}

fn compute_sort_key(
    id: &ResourceId,
    KindOrder {
        order_first,
        order_last,
    }: &KindOrder,
) -> (usize, String, String) {
    let find_index = |kinds: &[String]| kinds.iter().rposition(|kind| *kind == id.kind);
    let rank = match find_index(order_last) {
        Some(index) => order_first.len() + 1 + index,
        None => find_index(order_first).unwrap_or(order_first.len()),
    };
    let group = if id.get_group().is_empty() {
        "~G"
    } else {
        id.get_group()
    };
    let namespace = if id.namespace.is_empty() {
        "~X"
    } else {
        &id.namespace
    };
    (
        rank,
        format!("{group}_{}_{}", id.get_version(), id.kind),
        format!("{namespace}|{}", id.name),
    )
}
