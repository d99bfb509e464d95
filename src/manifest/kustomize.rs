//! Builds a kustomization from local files, with the same output as kustomize 5.8. Unsupported
//! fields fall back to the kustomize executable.

mod directory;
mod external;
mod fields;
mod generate;
mod images;
mod patch;
mod preflight;
mod references;
mod resource;
mod sort;
mod spec;
mod target;
mod transform;

use std::path::{Path, PathBuf};

use self::directory::{BuildSizeCounter, KustomizationDirectory};
use self::resource::KustomizeResource;
use super::{
    KustomizeLocator, MAX_DEPTH, ManifestDialect, ManifestDocument, ManifestError, check_identity,
    parse_manifests_with_dialect,
};

/// An error from an in-process build.
enum KustomizeBuildError {
    Invalid(ManifestError),
    /// The kustomization has a field that only the kustomize executable implements.
    Unsupported(ManifestError),
}

impl From<ManifestError> for KustomizeBuildError {
    fn from(error: ManifestError) -> Self {
        Self::Invalid(error)
    }
}

/// Builds the kustomization in the directory `path`. Returns its objects in kustomize's order.
pub(crate) fn build_kustomization(
    path: &Path,
    locate_kustomize: KustomizeLocator,
) -> Result<Vec<ManifestDocument>, ManifestError> {
    build_kustomization_in_process(path, &BuildSizeCounter::default()).or_else(
        |error| match error {
            KustomizeBuildError::Invalid(error) => Err(error),
            KustomizeBuildError::Unsupported(error) => {
                external::run_kustomize_build(path, &error, locate_kustomize)
            }
        },
    )
}

fn build_kustomization_in_process(
    path: &Path,
    size_counter: &BuildSizeCounter,
) -> Result<Vec<ManifestDocument>, KustomizeBuildError> {
    let directory = KustomizationDirectory::from_path(path, size_counter)?;
    let mut resources = accumulate_resources(&directory, Vec::new(), &mut Vec::new())?;
    generate::append_hash_suffixes(&mut resources);
    references::update_name_references(&mut resources)?;
    sort::sort_resources(&directory, &mut resources)?;
    let documents: Vec<_> = resources
        .into_iter()
        .map(KustomizeResource::into_document)
        .collect();
    documents
        .iter()
        .try_for_each(|document| check_identity(&document.object, &document.location))?;
    Ok(documents)
}

/// Adds the resources of `directory` to `resources`, and applies its transformers to all of them.
/// A component receives its parent's resources, and a base none. `ancestors` lists the including
/// kustomizations.
fn accumulate_resources(
    directory: &KustomizationDirectory<'_>,
    mut resources: Vec<KustomizeResource>,
    ancestors: &mut Vec<PathBuf>,
) -> Result<Vec<KustomizeResource>, KustomizeBuildError> {
    let spec = &directory.spec;
    ancestors.push(directory.root.clone());
    for (field, entry) in enumerate_field_paths("resources", &spec.resources)
        .chain(enumerate_field_paths("bases", &spec.bases))
    {
        if !directory.is_directory_entry(entry) {
            let (name, text) = directory.read_text(&field, entry)?;
            resources.extend(
                parse_manifests_with_dialect(&name, &text, ManifestDialect::Kustomize)?
                    .into_iter()
                    .map(KustomizeResource::new),
            );
            continue;
        }
        let base = open_nested_kustomization(directory, &field, entry, ancestors)?;
        if base.spec.is_component() {
            return Err(directory
                .create_error(
                    &field,
                    format!("{entry} is a Component; list it under components"),
                )
                .into());
        }
        resources.extend(accumulate_resources(&base, Vec::new(), ancestors)?);
    }
    generate::run_generators(directory, &mut resources)?;
    for (field, entry) in enumerate_field_paths("components", &spec.components) {
        let component = open_nested_kustomization(directory, &field, entry, ancestors)?;
        if !component.spec.is_component() {
            return Err(directory
                .create_error(
                    &field,
                    format!("{entry} is not a Component; list it under resources"),
                )
                .into());
        }
        resources = accumulate_resources(&component, resources, ancestors)?;
    }
    ancestors.pop();

    patch::apply_patches_before_rename(directory, &mut resources)?;
    transform::transform_names(spec, &mut resources);
    transform::transform_labels_and_annotations(spec, &mut resources);
    patch::apply_patches_after_rename(directory, &mut resources)?;
    transform::transform_replicas(directory, &mut resources)?;
    images::transform_images(directory, &mut resources)?;
    Ok(resources)
}

fn open_nested_kustomization<'a>(
    parent: &KustomizationDirectory<'a>,
    field: &str,
    entry: &str,
    ancestors: &[PathBuf],
) -> Result<KustomizationDirectory<'a>, KustomizeBuildError> {
    let nested = parent.open_base(field, entry)?;
    if ancestors.contains(&nested.root) {
        return Err(parent
            .create_error(
                field,
                format!("cycle detected: {entry} includes this kustomization"),
            )
            .into());
    }
    if ancestors.len() >= MAX_DEPTH {
        return Err(parent.create_error(field, describe_nesting_limit()).into());
    }
    Ok(nested)
}

fn describe_nesting_limit() -> String {
    format!("kustomization nesting exceeds the depth limit of {MAX_DEPTH}")
}

/// Pairs each of `items` with its field path, `<list_path>[<index>]`.
fn enumerate_field_paths<'a, T>(
    list_path: &'a str,
    items: &'a [T],
) -> impl Iterator<Item = (String, &'a T)> {
    items
        .iter()
        .enumerate()
        .map(move |(index, item)| (format!("{list_path}[{index}]"), item))
}
