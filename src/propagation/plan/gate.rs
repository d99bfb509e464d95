//! The interface through which rollouts and the removal guard defer parts of a plan.

use super::{PlanContext, PlanInput, RenderGroup, ResourceTemplate};
use crate::api::binding::{RemovalAction, RemovalReason, ResourceBinding, TargetCluster};

/// Filters a plan's manifests and removals. The default methods admit everything.
pub trait PlanGate {
    /// Returns the groups to dispatch in place of `groups`, which have the latest manifests.
    fn admit_groups(
        &mut self,
        _context: &PlanContext,
        _input: &PlanInput<'_>,
        _gate_input: GateInput<'_>,
        groups: Vec<RenderGroup>,
    ) -> Vec<RenderGroup> {
        groups
    }

    /// Whether the newest stored revision equals `groups`. `None` if it lacks the template.
    fn is_newest_revision(
        &self,
        _context: &PlanContext,
        _groups: &[RenderGroup],
        _targets: &[TargetCluster],
    ) -> Option<bool> {
        None
    }

    /// How the template that is rendered relates to its rollout.
    fn get_revision_state(&self) -> RevisionState {
        RevisionState::Current
    }

    /// The targets that retain the deleted template of `prior`. `None` removes it from all
    /// clusters.
    fn admit_deletion(
        &mut self,
        _context: &PlanContext,
        _prior: &ResourceBinding,
        _deleted_template: Option<&ResourceTemplate>,
    ) -> Option<RetainedTargets> {
        None
    }

    /// Whether [`Self::admit_groups`] omitted `cluster` because the revision that created the
    /// member object was rolled back.
    fn is_creation_reverted(&self, _cluster: &str) -> bool {
        false
    }

    /// The action for a deletion that has not started. `recorded` is the action in the stored
    /// binding.
    fn decide_removal_action(
        &self,
        _cluster: &str,
        _reason: RemovalReason,
        _recorded: Option<RemovalAction>,
    ) -> RemovalAction {
        RemovalAction::Delete
    }
}

/// How a template that is rendered relates to its rollout.
#[derive(Clone, Copy, PartialEq)]
pub enum RevisionState {
    /// A change of its manifests starts a revision, or is sent at once.
    Current,
    /// Its newest revision failed or was undone.
    Stopped,
    /// It is the source of an earlier revision.
    Earlier,
}

/// The clusters from which a rollout has not yet removed a deleted template.
#[derive(Default)]
pub struct RetainedTargets {
    /// Sorted by name.
    pub(crate) targets: Vec<TargetCluster>,
    /// The groups to dispatch to `targets`.
    pub(crate) groups: Vec<RenderGroup>,
}

/// The scheduling result that a gate receives.
#[derive(Clone, Copy)]
pub struct GateInput<'a> {
    /// The target clusters and their replicas.
    pub(crate) targets: &'a [TargetCluster],
    /// Whether the claiming policy has `propagateDeps`.
    pub(crate) propagates_dependencies: bool,
    /// Renders an earlier [`ResourceTemplate::json`] for the given targets, with the current
    /// overrides.
    pub(crate) render_source: &'a dyn Fn(&str, Vec<TargetCluster>) -> Vec<RenderGroup>,
}

/// Admits everything, so that a preview shows the final state of a change.
pub struct NoopGate;

impl PlanGate for NoopGate {}

/// The gate for rendering the source of an earlier revision.
pub(super) struct EarlierRevisionGate;

impl PlanGate for EarlierRevisionGate {
    fn get_revision_state(&self) -> RevisionState {
        RevisionState::Earlier
    }
}
