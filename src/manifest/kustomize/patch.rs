//! Strategic merge and JSON 6902 patches.

use indexmap::IndexMap;
use json_patch::jsonptr::PointerBuf;
use json_patch::{AddOperation, PatchOperation};
use serde_json::{Value, json};

use super::directory::KustomizationDirectory;
use super::fields::{MissingFields, visit_fields};
use super::resource::{
    KustomizeResource, ResourceId, ResourceNameIndex, convert_nulls_to_strings, is_explicit_null,
    set_metadata_field,
};
use super::spec::{PatchOptions, PatchSpec, PatchTarget};
use super::{enumerate_field_paths, target};
use crate::api::object::ObjectExt;
use crate::manifest::merge::apply_kustomize_merge;
use crate::manifest::size::ValueSize;
use crate::manifest::yaml::describe_depth_limit;
use crate::manifest::{
    FinalLineBreak, MAX_DEPTH, ManifestDialect, ManifestError, SourceLocation, parse_documents,
};

/// Applies `patchesStrategicMerge` and `patches`, which precede the name and label transformers.
pub(crate) fn apply_patches_before_rename(
    directory: &KustomizationDirectory<'_>,
    resources: &mut Vec<KustomizeResource>,
) -> Result<(), ManifestError> {
    let spec = &directory.spec;
    let legacy_patches: Vec<_> = (spec.patches_strategic_merge.iter().cloned())
        .map(|entry| match entry.contains(['\n', '{']) {
            true => PatchSpec {
                patch: entry,
                ..PatchSpec::default()
            },
            false => PatchSpec {
                path: entry,
                ..PatchSpec::default()
            },
        })
        .collect();
    // Kustomize trims inline `patches`, which removes the line break of a final block scalar.
    let trimmed_patches: Vec<_> = spec
        .patches
        .iter()
        .map(|patch| PatchSpec {
            patch: patch.patch.trim().to_owned(),
            ..patch.clone()
        })
        .collect();
    apply_patches(
        directory,
        enumerate_field_paths("patchesStrategicMerge", &legacy_patches)
            .chain(enumerate_field_paths("patches", &trimmed_patches)),
        resources,
    )
}

/// Applies `patchesJson6902`, which follows the name and label transformers.
pub(crate) fn apply_patches_after_rename(
    directory: &KustomizationDirectory<'_>,
    resources: &mut Vec<KustomizeResource>,
) -> Result<(), ManifestError> {
    apply_patches(
        directory,
        enumerate_field_paths("patchesJson6902", &directory.spec.patches_json6902),
        resources,
    )
}

fn apply_patches<'a>(
    directory: &KustomizationDirectory<'_>,
    patches: impl Iterator<Item = (String, &'a PatchSpec)>,
    resources: &mut Vec<KustomizeResource>,
) -> Result<(), ManifestError> {
    let mut name_index = None;
    for (field, patch) in patches {
        let name_index =
            name_index.get_or_insert_with(|| ResourceNameIndex::from_resources(resources));
        PatchApplier {
            directory,
            field: &field,
            resources,
            name_index,
        }
        .apply_patch(patch)?;
    }
    resources.retain(|resource| !resource.object.is_null());
    Ok(())
}

/// Applies the patch at the path `field` of a kustomization.
struct PatchApplier<'a> {
    directory: &'a KustomizationDirectory<'a>,
    field: &'a str,
    resources: &'a mut [KustomizeResource],
    name_index: &'a mut ResourceNameIndex,
}

impl PatchApplier<'_> {
    fn create_error(&self, message: impl std::fmt::Display) -> ManifestError {
        self.directory.create_error(self.field, message)
    }

    fn apply_patch(&mut self, patch: &PatchSpec) -> Result<(), ManifestError> {
        let (name, text) = match (patch.path.as_str(), patch.patch.trim()) {
            ("", "") => return Err(self.create_error("either patch or path is required")),
            ("", _) => (String::new(), patch.patch.clone()),
            (path, "") => self.directory.read_text(self.field, path)?,
            _ => return Err(self.create_error("patch and path are mutually exclusive")),
        };
        let parse_patch = |dialect| {
            parse_documents(&name, &text, dialect, FinalLineBreak::Absent)
                .map_err(|error| self.create_error(error))
        };
        let documents = parse_patch(ManifestDialect::Kustomize)?;
        if documents.first().is_some_and(|(first, _)| first.is_array()) {
            let (Some(target), [(Value::Array(operations), _)]) =
                (&patch.target, &parse_patch(ManifestDialect::Kubectl)?[..])
            else {
                return Err(
                    self.create_error("a JSON patch requires a target, and must be a single list")
                );
            };
            return self
                .select_targets(target)?
                .into_iter()
                .try_for_each(|resource_index| self.apply_json_patch(resource_index, operations));
        }
        if patch.target.is_some() && documents.len() > 1 {
            return Err(self.create_error("a patch with a target must be a single document"));
        }
        for (mut merge_patch, location) in documents {
            for map in ["/metadata/labels", "/metadata/annotations"] {
                if let (Some(_), Some(Value::Object(map))) =
                    (&patch.target, merge_patch.pointer_mut(map))
                {
                    convert_nulls_to_strings(map, &location);
                }
            }
            let resource_indexes = match &patch.target {
                Some(target) => self.select_targets(target)?,
                None => vec![self.find_patch_target(&merge_patch)?],
            };
            resource_indexes
                .into_iter()
                .try_for_each(|resource_index| {
                    self.apply_merge_patch(resource_index, &merge_patch, patch.options)
                })?;
        }
        Ok(())
    }

    fn select_targets(&self, target: &PatchTarget) -> Result<Vec<usize>, ManifestError> {
        target::select_resources(target, self.resources, self.name_index)
            .map_err(|cause| self.create_error(cause))
    }

    fn find_patch_target(&self, merge_patch: &Value) -> Result<usize, ManifestError> {
        if merge_patch.kind().is_empty() || merge_patch.name().is_empty() {
            return Err(
                self.create_error("a patch without a target requires kind and metadata.name")
            );
        }
        let id = ResourceId::from_object(merge_patch);
        let index = self
            .name_index
            .find_resource(self.resources, &id)
            .map_err(|cause| self.create_error(cause))?;
        index.ok_or_else(|| {
            self.create_error(format!("patch target {} {id} not found", id.api_version))
        })
    }

    fn apply_merge_patch(
        &mut self,
        resource_index: usize,
        merge_patch: &Value,
        options: PatchOptions,
    ) -> Result<(), ManifestError> {
        let KustomizeResource {
            object,
            id,
            location,
            ..
        } = &mut self.resources[resource_index];
        if merge_patch["$patch"] == "delete" {
            object.take();
            return Ok(());
        }
        normalize_merge_target(object, location);
        apply_kustomize_merge(object, merge_patch).map_err(|cause| {
            self.directory
                .create_error(self.field, format!("{id}: {cause}"))
        })?;
        object["apiVersion"] = id.api_version.as_str().into();
        visit_fields(object, "metadata", MissingFields::Create, &mut |_| {});
        set_metadata_field(object, "namespace", &id.namespace);
        if !options.allow_kind_change {
            object["kind"] = id.kind.as_str().into();
        }
        if !options.allow_name_change {
            set_metadata_field(object, "name", &id.name);
        }
        if options.allow_kind_change || options.allow_name_change {
            self.record_rename(resource_index);
        }
        Ok(())
    }

    fn record_rename(&mut self, resource_index: usize) {
        self.resources[resource_index].refresh_id();
        self.name_index
            .insert(&self.resources[resource_index].id.name, resource_index);
    }

    fn apply_json_patch(
        &mut self,
        resource_index: usize,
        operations: &[Value],
    ) -> Result<(), ManifestError> {
        let KustomizeResource { object, id, .. } = &mut self.resources[resource_index];
        // Kustomize stores internal annotations in this map, so it always exists for a patch.
        visit_fields(
            object,
            "metadata/annotations",
            MissingFields::Create,
            &mut |_| {},
        );
        for (operation_index, operation) in operations.iter().enumerate() {
            let create_operation_error = |cause: String| {
                self.directory.create_error(
                    self.field,
                    format!("{id}: operation {}: {cause}", operation_index + 1),
                )
            };
            let operation =
                translate_operation(operation, object).map_err(create_operation_error)?;
            let written_value = match &operation {
                PatchOperation::Add(add) => Some(&add.value),
                PatchOperation::Replace(replace) => Some(&replace.value),
                PatchOperation::Copy(copy) => object.pointer(copy.from.as_str()),
                PatchOperation::Move(operation) => object.pointer(operation.from.as_str()),
                _ => None,
            };
            if let Some(size) = written_value.map(ValueSize::from_value) {
                if operation.path().count() + size.depth >= MAX_DEPTH {
                    return Err(create_operation_error(describe_depth_limit()));
                }
                if matches!(operation, PatchOperation::Copy(_)) {
                    self.directory
                        .add_build_size(self.field, size.bytes as u64)?;
                }
            }
            json_patch::patch_unsafe(object, &[operation]).map_err(|error| {
                create_operation_error(format!("{}: {}", error.path, error.kind))
            })?;
        }
        if !object["metadata"].is_object() {
            return Err(self.create_error(format!(
                "the patch removes the metadata of {}",
                self.resources[resource_index].id
            )));
        }
        self.record_rename(resource_index);
        Ok(())
    }
}

/// Translates an operation from kustomize's dialect to RFC 6902. In that dialect a negative index
/// counts from the end, `replace` adds a missing key, and a missing key tests equal to null.
fn translate_operation(raw_operation: &Value, object: &Value) -> Result<PatchOperation, String> {
    let op = raw_operation["op"].as_str().unwrap_or_default();
    let resolve_pointer = |field: &str| {
        let is_insert = field == "path" && matches!(op, "add" | "copy" | "move");
        let mut resolved = String::new();
        for segment in raw_operation[field]
            .as_str()
            .unwrap_or_default()
            .split('/')
            .skip(1)
        {
            let offset_from_end = segment
                .strip_prefix('-')
                .and_then(|offset| offset.parse::<usize>().ok());
            let length = offset_from_end
                .and(object.pointer(&resolved))
                .and_then(Value::as_array)
                .map(Vec::len);
            let is_last = raw_operation[field]
                .as_str()
                .is_some_and(|path| path.matches('/').count() == resolved.matches('/').count() + 1);
            let index = length.zip(offset_from_end).and_then(|(length, offset)| {
                (length + usize::from(is_insert && is_last)).checked_sub(offset)
            });
            resolved += &format!(
                "/{}",
                index.map_or_else(|| segment.to_owned(), |index| index.to_string())
            );
        }
        resolved
    };
    if !raw_operation["path"]
        .as_str()
        .is_some_and(|path| path.contains('/'))
    {
        return Err("path must be a JSON pointer, such as /spec/replicas".into());
    }
    let path = resolve_pointer("path");
    let parent = path
        .rsplit_once('/')
        .and_then(|(parent, _)| object.pointer(parent));
    let is_missing_key = parent.is_some_and(Value::is_object) && object.pointer(&path).is_none();
    let path =
        PointerBuf::parse(path).map_err(|_| "path has an invalid escape: expected ~0 or ~1")?;
    let value = raw_operation["value"].clone();
    let operation = match op {
        "replace" if is_missing_key => {
            return Ok(PatchOperation::Add(AddOperation { path, value }));
        }
        "test" if is_missing_key && value.is_null() => {
            json!({"op": op, "path": "/kind", "value": object["kind"]})
        }
        "add" | "replace" | "test" | "remove" => json!({"op": op, "path": path, "value": value}),
        "copy" | "move" if raw_operation["from"].is_string() => {
            json!({"op": op, "path": path, "from": resolve_pointer("from")})
        }
        _ => {
            return Err(
                "op must be add, remove, replace, test, copy or move; copy and move require from"
                    .into(),
            );
        }
    };
    serde_json::from_value(operation)
        .map_err(|_| "from has an invalid escape: expected ~0 or ~1".into())
}

/// Applies the side effects of kustomize's merge: it removes keys with an implicit null, and keeps
/// only the last of duplicate `env` entries.
fn normalize_merge_target(node: &mut Value, location: &SourceLocation) {
    match node {
        Value::Object(map) => map.retain(|key, child| {
            if let ("env", Value::Array(variables)) = (key.as_str(), &mut *child)
                && variables
                    .iter()
                    .all(|variable| variable["name"].is_string())
            {
                let by_name: IndexMap<_, _> = variables
                    .drain(..)
                    .map(|item| (item["name"].clone(), item))
                    .collect();
                variables.extend(by_name.into_values());
            }
            normalize_merge_target(child, location);
            !child.is_null() || is_explicit_null(key, location)
        }),
        Value::Array(items) => {
            // Kustomize descends only into lists that have a merge key.
            let can_merge = |item: &&mut Value| {
                ["name", "port", "containerPort"]
                    .iter()
                    .any(|key| item.get(key).is_some())
            };
            for item in items.iter_mut().filter(can_merge) {
                normalize_merge_target(item, location);
            }
        }
        _ => {}
    }
}
