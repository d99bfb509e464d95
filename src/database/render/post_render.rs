//! The last render step of a StatefulSet, which runs after overrides are applied to it and its
//! ConfigMaps.

use serde_json::{Value, json};

use super::config::ConfigTemplate;
use super::labels;
use super::rendered_database::{RenderedDatabase, TlsSecretTemplate};
use super::replica_group_spec::ReplicaGroupSpec;
use crate::api::FieldError;
use crate::api::object::{ObjectExt, as_items, compute_digest, set_metadata_entry};

/// The data of one component that per-member rendering requires.
pub(crate) struct RenderedComponent {
    pub(crate) name: String,
    pub(crate) field_path: String,
    pub(crate) group: ReplicaGroupSpec,
    pub(crate) configs: Vec<ConfigTemplate>,
    pub(crate) tls: Option<TlsSecretTemplate>,
}

impl RenderedComponent {
    pub(crate) fn has_secrets(&self) -> bool {
        self.tls.is_some() || self.configs.iter().any(|config| config.is_secret)
    }
}

fn find_object_index(objects: &[Value], kind: &str, name: &str) -> Option<usize> {
    objects
        .iter()
        .position(|object| object.kind() == kind && object.name() == name)
}

impl RenderedDatabase {
    /// Annotates each StatefulSet with its config hash and its [`ReplicaGroupSpec`]. `objects` is
    /// `self.objects` after overrides, which must not have changed `replicas` or
    /// `volumeClaimTemplates`, because other objects are derived from them.
    pub(crate) fn finalize_stateful_sets(&self, objects: &mut [Value]) -> Result<(), FieldError> {
        for workload in &self.workloads {
            let find_stateful_set =
                |objects: &[Value]| find_object_index(objects, "StatefulSet", &workload.name);
            let (Some(stateful_set_index), Some(original)) =
                (find_stateful_set(objects), find_stateful_set(&self.objects))
            else {
                continue;
            };
            let original = &self.objects[original];
            for field in ["replicas", "volumeClaimTemplates"] {
                if objects[stateful_set_index]["spec"][field] != original["spec"][field] {
                    let message = format!(
                        "an override changes spec.{field} of {}; override this field on the \
                         database instead, so that the configuration and peer lists are updated",
                        original.to_key()
                    );
                    return Err(FieldError::new(
                        format!("{}.{field}", workload.field_path),
                        message,
                    ));
                }
            }
            let mut group = workload.group.clone();
            propagate_image_overrides(&mut group, original, &objects[stateful_set_index]);
            let mut static_content = Vec::new();
            let mut replaced_parameters = Vec::new();
            let mut has_unhashed_file = false;
            for config in &workload.configs {
                let Some(index) =
                    find_object_index(objects, "ConfigMap", config.get_config_map_name())
                else {
                    continue;
                };
                static_content.push(config.extract_static_content(&objects[index]));
                replaced_parameters.extend(config.extract_replaced_parameters(&objects[index]));
                if let Some(reload) = group
                    .reloads
                    .iter_mut()
                    .find(|reload| reload.config_map == config.get_config_map_name())
                {
                    reload.hash = compute_digest(objects[index]["data"].to_string());
                    set_metadata_entry(
                        &mut objects[index],
                        "annotations",
                        labels::CONFIG_HASH,
                        &reload.hash,
                    );
                } else {
                    has_unhashed_file |= config.is_reloaded;
                }
                let variables =
                    find_object_index(objects, "ConfigMap", &config.format_env_from_name());
                static_content.extend(variables.map(|index| objects[index]["data"].clone()));
            }
            // Without a reload's hash, the first repetition would look like a hub upgrade.
            group.repeated_keys_hash = (has_unhashed_file || !replaced_parameters.is_empty())
                .then(|| compute_digest(json!(replaced_parameters).to_string()));
            let stateful_set = &mut objects[stateful_set_index];
            if !static_content.is_empty() {
                let hash = compute_digest(json!(static_content).to_string());
                set_metadata_entry(
                    &mut stateful_set["spec"]["template"],
                    "annotations",
                    labels::CONFIG_HASH,
                    hash,
                );
            }
            set_metadata_entry(
                stateful_set,
                "annotations",
                labels::GROUP,
                json!(group).to_string(),
            );
        }
        Ok(())
    }
}

/// If an override changed a container's image, applies that change to every action with the same
/// image.
fn propagate_image_overrides(group: &mut ReplicaGroupSpec, before: &Value, after: &Value) {
    let [before, after] = [before, after]
        .map(|stateful_set| as_items(&stateful_set["spec"]["template"]["spec"]["containers"]));
    let switchovers = group
        .switchover_with_candidate
        .iter_mut()
        .chain(&mut group.switchover_without_candidate);
    let images = group.actions.values_mut().map(|action| &mut action.image);
    for image in images.chain(switchovers.map(|switchover| &mut switchover.image)) {
        let original_container = before
            .iter()
            .find(|container| container["image"] == **image);
        let updated = original_container.and_then(|original_container| {
            after
                .iter()
                .find(|container| container["name"] == original_container["name"])
        });
        if let Some(updated) = updated.and_then(|container| container["image"].as_str()) {
            updated.clone_into(image);
        }
    }
}

/// Copies the sizes and labels of the immutable `volumeClaimTemplates` from `live` to `desired`.
/// The operator expands the PVCs directly.
pub(crate) fn retain_pvc_templates(desired: &mut Value, live: &Value) {
    if desired.get_annotation(labels::GROUP).is_none() {
        return;
    }
    let existing = as_items(&live["spec"]["volumeClaimTemplates"]);
    let templates = desired
        .pointer_mut("/spec/volumeClaimTemplates")
        .and_then(Value::as_array_mut);
    for (template, existing) in templates.into_iter().flatten().zip(existing) {
        template["spec"]["resources"] = existing["spec"]["resources"].clone();
        template["metadata"]["labels"] = existing["metadata"]["labels"].clone();
    }
}
