//! The outcome of configuration reloads, which is stored in annotations on each pod.

use serde_json::json;

use super::group::{DatabaseInstance, ObservedReplicaGroup};
use super::labels;
use super::objects::ObservedObject;
use super::result::{Mutation, MutationAction, ReconcileResult};
use crate::api::object::truncate_text;
use crate::database::render::labels::CONTROLLER;

/// A reload command prints this, followed by the cause, to reject the mounted files. Other output
/// is never stored, since it may contain a password.
const REJECTION_PREFIX: &str = "invalid configuration: ";
const MAX_CAUSE_LENGTH: usize = 300;

/// Returns the patch that replaces `loaded_patch` if a reload command's `output` is a rejection.
pub(crate) fn build_config_rejected_patch(
    loaded_patch: &Mutation,
    output: &str,
) -> Option<Mutation> {
    let mut lines = output.lines();
    let cause = lines.find_map(|line| line.strip_prefix(REJECTION_PREFIX))?;
    let cause = truncate_text(&cause.replace(char::is_control, " "), MAX_CAUSE_LENGTH);
    let mut mutation = loaded_patch.clone();
    let MutationAction::Patch(patch) = &mut mutation.action else {
        return None;
    };
    let annotations = &mut patch["metadata"]["annotations"];
    let hash = annotations[labels::CONFIG_LOADED].as_str()?;
    // The command may have applied a part of the files, so an undo must reload them again.
    *annotations = json!({
        labels::CONFIG_REJECTED: format!("{hash} {cause}"),
        labels::CONFIG_LOADED: null,
    });
    Some(mutation)
}

impl ObservedReplicaGroup {
    /// Returns why `instance` rejected the current configuration.
    pub(super) fn get_config_rejection<'a>(
        &self,
        instance: &'a DatabaseInstance,
    ) -> Option<&'a str> {
        let annotation = instance.pod.get_annotation(labels::CONFIG_REJECTED)?;
        let (hash, cause) = annotation.split_once(' ')?;
        (self.compute_config_hash()? == hash).then_some(cause)
    }
}

/// Blocks the group if a pod rejected the current configuration.
pub(crate) fn report_rejection(group: &ObservedReplicaGroup) -> Option<ReconcileResult> {
    group.instances.iter().find_map(|instance| {
        let cause = group.get_config_rejection(instance)?;
        let message = format!("{} rejected the configuration: {cause}", instance.name());
        Some(ReconcileResult::new_blocked(group, message))
    })
}

/// Defers the removal of a healthy pod until the updated pods have loaded the configuration, under
/// Patroni or a controller on the member. The reload validates it, and under Patroni sets how many
/// replicas a commit waits for.
pub(crate) fn wait_for_reloads(group: &ObservedReplicaGroup) -> Option<ReconcileResult> {
    if !group.spec.is_labelled_by_engine() && group.stateful_set.get_label(CONTROLLER).is_none() {
        return None;
    }
    report_rejection(group).or_else(|| {
        let mut instances = group.instances.iter();
        let instance = instances.find(|instance| group.needs_reload(instance))?;
        let activity = format!("reloading the configuration of {}", instance.name());
        Some(ReconcileResult::new_in_progress(group, activity))
    })
}
