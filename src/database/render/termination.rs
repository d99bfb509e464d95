//! Decides which member objects are deleted with a database.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::labels;
use crate::api::object::ObjectExt;

/// A database's `terminationPolicy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum TerminationPolicy {
    /// Deletion is rejected, or blocked until the policy changes.
    DoNotTerminate,
    /// Deletes the pods. Retains PVCs, Secrets and configuration.
    Halt,
    /// Deletes everything except backups. Retains the Secrets if any data is retained.
    Delete,
    /// Deletes everything, including backups.
    WipeOut,
}

/// The action for a PVC or a backup that the hub did not render.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RetentionAction {
    /// The object is not modified.
    Keep,
    /// The object is annotated with its database's spec, so that an equal database can adopt it.
    Annotate,
    /// The object is deleted.
    Delete,
}

impl TerminationPolicy {
    /// Returns `DoNotTerminate` if `spec.terminationPolicy` is missing or invalid, so that nothing
    /// is deleted.
    pub(crate) fn from_database(database: &Value) -> Self {
        Self::deserialize(&database["spec"]["terminationPolicy"]).unwrap_or(Self::DoNotTerminate)
    }

    /// Whether the rendered object `name` of `kind` is deleted, given that no data is retained.
    pub(crate) fn deletes_object(self, kind: &str, name: &str) -> bool {
        match self {
            Self::DoNotTerminate => false,
            Self::Halt => kind != "Secret" && (kind != "ConfigMap" || name.ends_with("-rsm-env")),
            Self::Delete | Self::WipeOut => true,
        }
    }

    /// Decides the action for each PVC and backup in `objects`, a member's objects with the
    /// database's instance label.
    pub(crate) fn decide_retention_actions(
        self,
        objects: &[Value],
    ) -> Vec<(&Value, RetentionAction)> {
        // A remaining StatefulSet, and therefore its PVCs, belongs to another owner.
        let is_in_use = objects.iter().any(is_component_stateful_set);
        let data_objects = objects
            .iter()
            .filter(|object| contains_database_data(object));
        data_objects
            .map(|object| {
                (
                    object,
                    if is_in_use {
                        RetentionAction::Keep
                    } else {
                        self.decide_retention_action(object)
                    },
                )
            })
            .collect()
    }

    fn decide_retention_action(self, object: &Value) -> RetentionAction {
        let is_backup = is_backup(object);
        let is_retained = object
            .get_label(labels::BACKUP_PROTECTION)
            .is_some_and(|value| value.eq_ignore_ascii_case("Retain"));
        match self {
            Self::DoNotTerminate => RetentionAction::Keep,
            Self::WipeOut if !is_retained => RetentionAction::Delete,
            Self::Delete if !is_retained && !is_backup => RetentionAction::Delete,
            _ if is_backup => RetentionAction::Keep,
            _ => RetentionAction::Annotate,
        }
    }
}

/// Whether `object`, which has a database's instance label, stores its data and is not being
/// deleted. Such data may be unusable without the database's Secrets.
pub(crate) fn contains_database_data(object: &Value) -> bool {
    (is_data_pvc(object) || is_backup(object)) && !object.is_deleting()
}

/// Whether the PersistentVolume `volume` outlives its PVC, and that PVC may be or have been one of
/// `database` in `namespace`. A deleted PVC has only left its name, `TEMPLATE-DATABASE-COMPONENT-N`.
pub(crate) fn is_retained_volume(volume: &Value, namespace: &str, database: &str) -> bool {
    let spec = &volume["spec"];
    let pvc_name = spec["claimRef"]["name"].as_str().unwrap_or_default();
    let has_pvc_name = pvc_name.rsplit_once('-').is_some_and(|(prefix, ordinal)| {
        ordinal.parse::<u32>().is_ok() && prefix.contains(&format!("-{database}-"))
    });
    has_pvc_name
        && spec["persistentVolumeReclaimPolicy"] == "Retain"
        && spec["claimRef"]["namespace"] == namespace
}

fn is_backup(object: &Value) -> bool {
    object.get_label(labels::BACKUP).is_some() || object.kind() == "Backup"
}

/// Whether `object` is the StatefulSet of a database component.
pub(crate) fn is_component_stateful_set(object: &Value) -> bool {
    object.kind() == "StatefulSet" && object.get_label(labels::COMPONENT).is_some()
}

/// Whether `object` is a PVC from a component's volumeClaimTemplate. The instance label is not
/// sufficient, because Helm also sets it.
pub(crate) fn is_data_pvc(object: &Value) -> bool {
    object.kind() == "PersistentVolumeClaim"
        && object.get_label(labels::MANAGED_BY) == Some("kubeblocks")
        && object.get_label(labels::PVC_TEMPLATE).is_some()
        && object.get_label(labels::BACKUP).is_none()
}

crate::api::impl_display_as_serialized!(TerminationPolicy);
