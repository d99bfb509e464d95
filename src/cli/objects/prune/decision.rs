//! Decides whether a member object of this hub can be pruned.

use serde_json::Value;

use crate::api::binding::ResourceBinding;
use crate::api::object::ObjectExt;
use crate::api::{condition, labels};
use crate::cli::objects::binding_index::find_unscheduled_status;
use crate::cli::objects::is_deletion_protected;

#[derive(Debug, PartialEq)]
pub(crate) struct PruneDecision {
    pub(crate) is_prunable: bool,
    pub(crate) reason: String,
}

impl PruneDecision {
    pub(crate) fn allow_prune(reason: impl Into<String>) -> Self {
        Self {
            is_prunable: true,
            reason: reason.into(),
        }
    }

    pub(crate) fn deny_prune(reason: impl Into<String>) -> Self {
        Self {
            is_prunable: false,
            reason: reason.into(),
        }
    }
}

/// The hub's state for one member object.
pub(crate) struct PruneContext<'a> {
    pub(crate) member_object: &'a Value,
    /// The member's name; `None` when it is not joined.
    pub(crate) cluster: Option<&'a str>,
    pub(crate) binding: Option<&'a ResourceBinding>,
    /// The source template, if it exists.
    pub(crate) template: Option<&'a Value>,
    /// Whether a policy selects `template`, or it propagates automatically.
    pub(crate) is_selected: bool,
    /// The value of `--unclaimed`.
    pub(crate) prune_unclaimed: bool,
}

/// Returns whether `binding` still manages `member_object` on `cluster`, including its deletion.
pub(crate) fn is_desired_on_cluster(
    member_object: &Value,
    cluster: &str,
    binding: &ResourceBinding,
) -> bool {
    !is_binding_unmatched(binding)
        && binding
            .list_managed_objects(cluster)
            .contains(&member_object.to_key())
}

/// Returns whether no policy claims the template. The binding then still lists its last placement.
fn is_binding_unmatched(binding: &ResourceBinding) -> bool {
    binding.spec.policy.is_none()
        && binding.spec.required_by.is_empty()
        && find_unscheduled_status(binding).is_some()
}

/// Decides for a member object for which [`is_desired_on_cluster`] is false.
pub(crate) fn decide_prune(context: &PruneContext<'_>) -> PruneDecision {
    if is_deletion_protected(context.member_object) {
        return PruneDecision::deny_prune(format!(
            "protected by the label {}",
            labels::DELETION_PROTECTED
        ));
    }
    let Some(cluster) = context.cluster else {
        return PruneDecision::allow_prune("the cluster is not joined");
    };
    let Some(template) = context.template else {
        return PruneDecision::allow_prune("the template is deleted");
    };
    let current_binding = context.binding.filter(|binding| {
        binding.spec.resource.uid == template.get_metadata_field("uid")
            && !is_binding_unmatched(binding)
    });
    let Some(binding) = current_binding else {
        return if context.is_selected {
            PruneDecision::deny_prune("the template exists, and its binding is not created yet")
        } else if context.prune_unclaimed {
            PruneDecision::allow_prune("no policy claims the template")
        } else {
            PruneDecision::deny_prune(
                "the template exists, but no policy claims it; see --unclaimed",
            )
        };
    };
    let is_scheduled = condition::find_condition(&binding.status.conditions, condition::SCHEDULED)
        .is_some_and(|scheduled| scheduled.is_true());
    if !is_scheduled || binding.status.observed_generation != binding.metadata.generation {
        PruneDecision::deny_prune("the template exists, and its scheduling is incomplete")
    } else if !binding.spec.list_target_clusters().contains(&cluster) {
        PruneDecision::allow_prune("the template is no longer scheduled to this cluster")
    } else if binding
        .status
        .get_by_cluster(cluster)
        .is_some_and(|group| group.state.is_applied())
    {
        PruneDecision::allow_prune("the template no longer renders this object")
    } else {
        PruneDecision::deny_prune(
            "the template is scheduled to this cluster, and is not applied yet",
        )
    }
}
