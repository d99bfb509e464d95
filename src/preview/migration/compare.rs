//! Compares Karmada's manifest of each member object with the one that the hub renders.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::karmada_labels::{self, FieldOwnership};
use crate::api::multi_cluster_service::MULTI_CLUSTER_SERVICE;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::preview::SecretVisibility;
use crate::preview::diff::{ChangeAction, ObjectChange, format_object_diff};
use crate::propagation::interpreter;
use crate::propagation::interpreter::InterpreterRegistry;
use crate::propagation::plan::{PlanSet, RenderOutcome, RenderedManifest};

/// Whether a live member object is managed by Karmada or by the destination hub.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ObjectOwnership {
    Managed,
    Unmanaged,
}

/// One object on one member cluster.
pub(crate) struct MigratedObject {
    pub(crate) key: ObjectKey,
    pub(crate) api_version: String,
    /// The manifest in Karmada's Work, sanitized by the hub's rules.
    karmada_manifest: Option<Value>,
    desired_state: MigrationDesiredState,
}

/// The hub's desired state of a member object.
enum MigrationDesiredState {
    Absent,
    Apply(Arc<RenderedManifest>),
    /// Contains the reason, unless Karmada does not update the object either.
    Suspend(Option<String>),
}

/// Indexes the manifests of `works` by cluster and key. Skips Karmada's system objects, such as the
/// RBAC objects of its proxy, and MultiClusterServices, whose Works it never dispatches.
fn collect_work_manifests(works: Vec<Value>) -> BTreeMap<(String, ObjectKey), Value> {
    let is_user_object = |object: &Value| {
        object.get_label("karmada.io/system").is_none()
            && object.kind() != MULTI_CLUSTER_SERVICE.kind
    };
    let mut manifests_by_key = BTreeMap::new();
    for mut work in works.into_iter().filter(is_user_object) {
        let Some(cluster) = work
            .namespace()
            .strip_prefix("karmada-es-")
            .map(str::to_owned)
        else {
            continue;
        };
        let manifests = work
            .pointer_mut("/spec/workload/manifests")
            .and_then(Value::as_array_mut);
        for manifest in manifests
            .into_iter()
            .flatten()
            .filter(|manifest| is_user_object(manifest))
        {
            manifests_by_key.insert((cluster.clone(), manifest.to_key()), manifest.take());
        }
    }
    manifests_by_key
}

pub(crate) fn group_objects_by_member(
    plan_set: &PlanSet,
    works: Vec<Value>,
) -> BTreeMap<String, Vec<MigratedObject>> {
    let mut karmada_manifests = collect_work_manifests(works);
    let mut members: BTreeMap<_, _> = plan_set
        .context
        .clusters
        .iter()
        .map(|cluster| (cluster.name.clone(), Vec::new()))
        .collect();
    for planned in &plan_set.templates {
        let plan = &planned.plan;
        let template = planned.template.parse_object();
        for (group, cluster) in plan
            .groups
            .iter()
            .flat_map(|group| group.iter_cluster_names().map(move |name| (group, name)))
        {
            let desired_state = match (&group.outcome, group.manifests()) {
                (RenderOutcome::Suspended(_), _)
                    if plan.policy.is_none() || plan.is_suspended_on(cluster) =>
                {
                    MigrationDesiredState::Suspend(None)
                }
                (RenderOutcome::Suspended(suspension), _) => {
                    MigrationDesiredState::Suspend(Some(suspension.message.clone()))
                }
                (_, [rendered]) => MigrationDesiredState::Apply(rendered.clone()),
                _ => MigrationDesiredState::Absent,
            };
            // A FederatedResourceQuota renders to an object of another kind.
            let (key, api_version) = match group.manifests() {
                [rendered] => (&rendered.key, rendered.api_version.clone()),
                _ => (&planned.template.key, planned.template.api_version.clone()),
            };
            let mut karmada_manifest = karmada_manifests.remove(&(cluster.to_owned(), key.clone()));
            if let Some(manifest) = &mut karmada_manifest {
                interpreter::sanitize_manifest(manifest, &template);
            }
            let object = MigratedObject {
                key: key.clone(),
                api_version,
                karmada_manifest: karmada_manifest.map(karmada_labels::strip_controller_metadata),
                desired_state,
            };
            members.entry(cluster.to_owned()).or_default().push(object);
        }
    }
    for ((cluster, key), manifest) in karmada_manifests {
        let api_version = manifest.api_version().to_owned();
        let object = MigratedObject {
            key,
            api_version,
            karmada_manifest: Some(manifest),
            desired_state: MigrationDesiredState::Absent,
        };
        members
            .entry(cluster)
            .and_modify(|objects| objects.push(object));
    }
    members
}

impl MigratedObject {
    /// Whether the hub will manage the object.
    pub(crate) fn is_desired(&self) -> bool {
        !matches!(self.desired_state, MigrationDesiredState::Absent)
    }

    /// Builds the manifest that the hub would apply to `live`, if any.
    pub(crate) fn build_dry_run_manifest(
        &self,
        live: &Value,
        ownership: ObjectOwnership,
        interpreters: &InterpreterRegistry,
    ) -> Option<Value> {
        let MigrationDesiredState::Apply(rendered) = &self.desired_state else {
            return None;
        };
        let mut body = rendered.parse_object();
        if interpreters.has_retain_hook(&self.api_version, self.key.kind()) {
            body = interpreters
                .retain_fields(body.clone(), live)
                .unwrap_or(body);
        }
        if let Some(replicas) = body
            .pointer_mut("/spec/replicas")
            .filter(|_| rendered.retains_replicas)
        {
            *replicas = live["spec"]["replicas"].clone();
        }
        (ownership == ObjectOwnership::Managed || rendered.overwrite).then_some(body)
    }

    /// Returns Karmada's manifest and the hub's, if they differ.
    fn find_differing_manifests(&self) -> Option<(&Value, Value)> {
        let (Some(karmada_manifest), MigrationDesiredState::Apply(rendered)) =
            (&self.karmada_manifest, &self.desired_state)
        else {
            return None;
        };
        Some((
            karmada_manifest,
            karmada_labels::strip_controller_metadata(rendered.parse_object()),
        ))
        .filter(|(karmada_manifest, hub_manifest)| {
            remove_empty_maps(karmada_manifest) != remove_empty_maps(hub_manifest)
        })
    }

    /// Transfers Karmada's fields if it may have written some that the hub must remove. The specs
    /// of Jobs, Pods and PVCs are mostly immutable, so removing a field would fail.
    pub(crate) fn decide_field_ownership(&self) -> FieldOwnership {
        let is_immutable = ["Job", "Pod", "PersistentVolumeClaim"].contains(&self.key.kind());
        if self.find_differing_manifests().is_some() && !is_immutable {
            FieldOwnership::Transfer
        } else {
            FieldOwnership::Keep
        }
    }

    /// Computes the change that the migration makes, apart from ownership metadata. `dry_run` is
    /// the member's response to [`Self::build_dry_run_manifest`].
    pub(crate) fn compute_change(
        &self,
        live: Option<Value>,
        ownership: ObjectOwnership,
        dry_run: Option<Result<Value, String>>,
    ) -> Option<ObjectChange> {
        let is_managed = ownership == ObjectOwnership::Managed;
        let build_update = |reason: &str, old: Value, new: Value| {
            let restarts_pods = old["spec"]["template"]["spec"].is_object()
                && old["spec"]["template"] != new["spec"]["template"];
            let reason = format!(
                "{reason}{}",
                if restarts_pods {
                    ", and its pods restart"
                } else {
                    ""
                }
            );
            (old != new).then(|| ObjectChange {
                action: ChangeAction::Update,
                reason,
                lines: format_object_diff(Some(old), new, SecretVisibility::Masked),
            })
        };
        match (&self.desired_state, live, dry_run) {
            (MigrationDesiredState::Apply(rendered), None, _) => Some(ObjectChange {
                lines: format_object_diff(None, rendered.parse_object(), SecretVisibility::Masked),
                ..ObjectChange::new(ChangeAction::Create, "")
            }),
            (MigrationDesiredState::Apply(_), _, Some(Err(error))) => Some(ObjectChange::new(
                ChangeAction::Suspend,
                &format!("the member cluster rejects the dry run: {error}"),
            )),
            (MigrationDesiredState::Apply(_), Some(live), Some(Ok(dry_run))) => {
                match self.find_differing_manifests().filter(|_| is_managed) {
                    Some((karmada_manifest, hub_manifest)) => build_update(
                        "the rendered manifest differs from Karmada's",
                        karmada_manifest.clone(),
                        hub_manifest,
                    ),
                    None => build_update(
                        "the live object differs from the rendered manifest",
                        karmada_labels::strip_controller_metadata(live),
                        karmada_labels::strip_controller_metadata(dry_run),
                    ),
                }
            }
            (MigrationDesiredState::Suspend(Some(cause)), ..) => {
                Some(ObjectChange::new(ChangeAction::Suspend, cause))
            }
            (MigrationDesiredState::Absent, Some(_), _) if is_managed => Some(ObjectChange::new(
                ChangeAction::Orphan,
                "the hub does not propagate the object to this cluster",
            )),
            _ => None,
        }
    }
}

/// Removes empty maps, which Karmada's sanitization keeps and the hub's does not.
fn remove_empty_maps(value: &Value) -> Value {
    let Value::Object(map) = value else {
        return value.clone();
    };
    let entries = map
        .iter()
        .map(|(key, child)| (key, remove_empty_maps(child)));
    entries
        .filter(|(_, child)| child.as_object().is_none_or(|map| !map.is_empty()))
        .collect()
}
