//! The kinds that store a database's data, and the PVCs that backups and restores create.

use serde_json::{Value, json};

use super::replica_group_spec::ReplicaGroupSpec;
use crate::api::object::{ObjectExt, set_metadata_entry};
use crate::api::{KnownResource, PVC};

/// KubeBlocks' Backup, which has an effect only where its data protection controller runs.
pub(crate) const BACKUP: KnownResource = KnownResource {
    api_version: "dataprotection.kubeblocks.io/v1alpha1",
    kind: "Backup",
    plural: "backups",
    namespaced: true,
};
/// A CSI snapshot of a PVC.
pub(crate) const VOLUME_SNAPSHOT: KnownResource = KnownResource {
    api_version: "snapshot.storage.k8s.io/v1",
    kind: "VolumeSnapshot",
    plural: "volumesnapshots",
    namespaced: true,
};

/// The kinds that can store a database's data on a member.
pub(crate) const DATA_KINDS: [KnownResource; 3] = [PVC, VOLUME_SNAPSHOT, BACKUP];

fn build_base_object(
    stateful_set: &Value,
    api_version: &str,
    kind: &str,
    name: &str,
    labels: &Value,
) -> Value {
    let metadata = json!({"name": name, "namespace": stateful_set.namespace(), "labels": labels});
    json!({"apiVersion": api_version, "kind": kind, "metadata": metadata})
}

fn get_selector_labels(stateful_set: &Value) -> &Value {
    &stateful_set["spec"]["selector"]["matchLabels"]
}

/// Builds the PVC `name` from the volumeClaimTemplate `template`, with the currently desired size
/// and an optional `snapshot` as its data source. Returns `None` if `stateful_set` has no such
/// template or no valid [`ReplicaGroupSpec`].
pub fn build_pvc(
    stateful_set: &Value,
    template: &str,
    name: &str,
    snapshot: Option<&str>,
) -> Option<Value> {
    let source = stateful_set["spec"]["volumeClaimTemplates"]
        .as_array()?
        .iter()
        .find(|candidate| candidate.name() == template)?;
    let mut pvc = build_base_object(
        stateful_set,
        "v1",
        "PersistentVolumeClaim",
        name,
        get_selector_labels(stateful_set),
    );
    for (key, value) in source.labels() {
        set_metadata_entry(&mut pvc, "labels", key, value.as_str()?);
    }
    pvc["spec"] = source["spec"].clone();
    if let Some(volume) = ReplicaGroupSpec::from_stateful_set(stateful_set)
        .ok()??
        .volumes
        .iter()
        .find(|volume| volume.name == template)
    {
        pvc["spec"]["resources"]["requests"]["storage"] = json!(volume.size);
    }
    if let Some(snapshot) = snapshot {
        let kind = VOLUME_SNAPSHOT.to_group_kind();
        pvc["spec"]["dataSource"] =
            json!({"apiGroup": kind.group, "kind": kind.kind, "name": snapshot});
    }
    Some(pvc)
}
