//! The result of one reconcile: mutations, and the state to store.

use serde_json::{Value, json};

use super::group::ObservedReplicaGroup;
use super::labels;
use super::objects::ObservedObject;
use super::state::{ReplicaGroupState, ReplicaGroupStatus};
use crate::api::exec::ExecCommand;
use crate::api::object::ObjectExt;
use crate::api::{self, KnownResource};

/// One write request to the member, in the group's namespace.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Mutation {
    pub(crate) kind: KnownResource,
    pub(crate) name: String,
    pub(crate) action: MutationAction,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum MutationAction {
    /// Creates this object.
    Create(Value),
    /// Sends this merge patch, which has the object's UID as a precondition.
    Patch(Value),
    /// Deletes the object with this UID.
    Delete(String),
}

impl Mutation {
    pub(super) fn create_object(kind: KnownResource, object: Value) -> Self {
        Self {
            kind,
            name: object.name().to_owned(),
            action: MutationAction::Create(object),
        }
    }

    pub(super) fn patch_object(
        kind: KnownResource,
        object: &impl ObservedObject,
        mut patch: Value,
    ) -> Self {
        patch["metadata"]["uid"] = object.metadata().uid.as_str().into();
        Self {
            kind,
            name: object.name().to_owned(),
            action: MutationAction::Patch(patch),
        }
    }

    pub(super) fn delete_object(kind: KnownResource, object: &impl ObservedObject) -> Self {
        Self {
            kind,
            name: object.name().to_owned(),
            action: MutationAction::Delete(object.metadata().uid.clone()),
        }
    }
}

/// The work in progress on a group, with its status message.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum GroupActivity {
    /// Completes without intervention.
    InProgress(String),
    /// Requires manual intervention.
    Blocked(String),
}

/// A Kubernetes Event for the group's StatefulSet.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct GroupEvent {
    /// The action in upper case.
    pub(crate) reason: String,
    pub(crate) message: String,
    pub(crate) is_warning: bool,
}

/// The caller sends `mutations`, then stores the other fields on the StatefulSet in one request.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ReconcileResult {
    /// Sent in order.
    pub(crate) mutations: Vec<Mutation>,
    /// Pod names and commands to run after `mutations`. Their failures are ignored.
    pub(crate) execs: Vec<(String, ExecCommand)>,
    pub(crate) state: ReplicaGroupState,
    /// The StatefulSet's new `spec.replicas`, if it changes.
    pub(crate) replicas: Option<i32>,
    /// Written to the pod template to create a new revision.
    pub(crate) restart_operation_id: Option<String>,
    /// `None` if the group is idle.
    pub(crate) activity: Option<GroupActivity>,
    /// Recorded after the state is stored.
    pub(crate) event: Option<GroupEvent>,
    /// Whether the result depends on roles, and so requires a [`super::RoleConfirmation`].
    pub(crate) is_disruptive: bool,
}

impl ReconcileResult {
    /// Returns a result that changes nothing.
    pub(crate) fn new_idle(group: &ObservedReplicaGroup) -> Self {
        let state = group.state.clone();
        Self {
            mutations: Vec::new(),
            execs: Vec::new(),
            state,
            replicas: None,
            restart_operation_id: None,
            activity: None,
            event: None,
            is_disruptive: false,
        }
    }

    pub(super) fn new_in_progress(
        group: &ObservedReplicaGroup,
        message: impl Into<String>,
    ) -> Self {
        Self {
            activity: Some(GroupActivity::InProgress(message.into())),
            ..Self::new_idle(group)
        }
    }

    pub(super) fn new_blocked(group: &ObservedReplicaGroup, message: impl Into<String>) -> Self {
        Self {
            activity: Some(GroupActivity::Blocked(message.into())),
            ..Self::new_idle(group)
        }
    }

    /// Scales the StatefulSet to zero. Returns `None` once it has no pods.
    pub(super) fn stop_pods(group: &ObservedReplicaGroup) -> Option<Self> {
        let replicas = (group.get_replicas() != 0).then_some(0);
        (replicas.is_some() || !group.instances.is_empty() || !group.is_generation_observed()).then(
            || Self {
                replicas,
                ..Self::new_in_progress(group, "stopping the pods")
            },
        )
    }

    pub(super) fn with_mutation(mut self, mutation: Mutation) -> Self {
        self.mutations.push(mutation);
        self
    }

    pub(super) fn with_state_change(mut self, change: impl FnOnce(&mut ReplicaGroupState)) -> Self {
        change(&mut self.state);
        self
    }

    /// Keeps the activity and discards all changes.
    pub(crate) fn into_deferred(self, group: &ObservedReplicaGroup) -> Self {
        Self {
            activity: self.activity,
            ..Self::new_idle(group)
        }
    }

    pub(super) fn has_changes(&self, group: &ObservedReplicaGroup) -> bool {
        !self.mutations.is_empty()
            || self.state != group.state
            || self.replicas.is_some()
            || self.restart_operation_id.is_some()
    }

    /// Whether [`Self::build_state_patch`] can change only the status of `group`.
    pub(crate) fn is_status_only(&self, group: &ObservedReplicaGroup) -> bool {
        self.state == group.state && self.replicas.is_none() && self.restart_operation_id.is_none()
    }

    /// Returns the patch that stores this result and `status`, or `None` if nothing changed. The
    /// observed resourceVersion is its precondition.
    pub(crate) fn build_state_patch(
        &self,
        group: &ObservedReplicaGroup,
        status: &ReplicaGroupStatus,
    ) -> Option<Mutation> {
        let state = ReplicaGroupState {
            has_been_ready: self.state.has_been_ready || status.ready,
            ..self.state.clone()
        };
        let annotations = json!({
            labels::STATE: json!(state).to_string(),
            labels::STATUS: json!(status).to_string(),
        });
        let is_unchanged =
            |key| group.stateful_set.get_annotation(key) == annotations[key].as_str();
        if is_unchanged(labels::STATE)
            && is_unchanged(labels::STATUS)
            && self.replicas.is_none()
            && self.restart_operation_id.is_none()
        {
            return None;
        }
        let resource_version = &group.stateful_set.metadata.resource_version;
        let mut patch =
            json!({"metadata": {"resourceVersion": resource_version, "annotations": annotations}});
        if let Some(replicas) = self.replicas {
            patch["spec"]["replicas"] = replicas.into();
        }
        if let Some(id) = &self.restart_operation_id {
            patch["spec"]["template"]["metadata"]["annotations"][labels::OPERATION] =
                id.as_str().into();
        }
        Some(Mutation::patch_object(
            api::STATEFUL_SET,
            &group.stateful_set,
            patch,
        ))
    }
}
