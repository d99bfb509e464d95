//! Rejects remote references and plugins in a kustomization tree before the kustomize executable
//! runs.
//!
//! Kustomize has no flag that disables downloads, so every field that can contain a path is
//! checked.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::bytes::Regex;
use serde_json::Value;

use super::directory::{
    BuildSizeCounter, describe_remote, describe_unreadable_entry, has_url_scheme, is_remote,
    read_kustomization,
};
use super::spec::USE_KUSTOMIZE_HINT;
use super::{KustomizeBuildError, build_kustomization_in_process, describe_nesting_limit};
use crate::api::object::{ObjectExt, as_items, escape_control_chars};
use crate::manifest::sources::{decode_text, read_bytes};
use crate::manifest::{
    MAX_DEPTH, ManifestDialect, ManifestDocument, ManifestError, SourceLocation,
    parse_manifests_with_dialect,
};

/// Whether a tree defines a Secret, which kustomize's error messages could quote.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SecretPresence {
    NoSecrets,
    HasSecrets,
}

/// What kustomize loads for a field of a kustomization or of a built-in plugin's configuration.
#[derive(Clone, Copy)]
enum FieldRole {
    /// Nothing.
    Inline,
    /// Files, and directories with a kustomization.
    Resources,
    /// Files, named by the field's strings or by the fields nested in it.
    Files,
    /// Configurations of generators, transformers or validators.
    Plugins,
    /// Charts, by running Helm.
    Helm,
}

/// Returns `None` if `key` is not a kustomization field.
fn classify_field(key: &str) -> Option<FieldRole> {
    Some(match fold_case(key).as_str() {
        "apiversion" | "kind" | "metadata" | "nameprefix" | "namesuffix" | "namespace"
        | "commonlabels" | "labels" | "commonannotations" | "images" | "imagetags" | "replicas"
        | "vars" | "sortoptions" | "generatoroptions" | "buildmetadata" | "helmglobals" => {
            FieldRole::Inline
        }
        "resources" | "bases" | "components" => FieldRole::Resources,
        "crds"
        | "configurations"
        | "openapi"
        | "patches"
        | "patchesjson6902"
        | "patchesstrategicmerge"
        | "replacements"
        | "configmapgenerator"
        | "secretgenerator" => FieldRole::Files,
        "generators" | "transformers" | "validators" => FieldRole::Plugins,
        "helmcharts" | "helmchartinflationgenerator" => FieldRole::Helm,
        _ => return None,
    })
}

/// Go matches field names under Unicode case folding, in which `ſ` equals `s`.
fn fold_case(key: &str) -> String {
    key.to_uppercase().to_lowercase()
}

/// Checks the kustomization in `directory` and everything that it references.
pub(crate) fn check_tree(directory: &Path) -> Result<SecretPresence, ManifestError> {
    let mut checker = PreflightChecker {
        visited: HashSet::new(),
        size_counter: BuildSizeCounter::default(),
        secret_presence: SecretPresence::NoSecrets,
    };
    checker.check_directory(directory, 0)?;
    Ok(checker.secret_presence)
}

struct PreflightChecker {
    visited: HashSet<PathBuf>,
    size_counter: BuildSizeCounter,
    secret_presence: SecretPresence,
}

/// A field of a kustomization or of a plugin's configuration.
struct FieldLocation<'a> {
    /// The directory that the field's paths are relative to.
    directory: &'a Path,
    file_location: &'a SourceLocation,
    field: String,
}

impl FieldLocation<'_> {
    fn append_path(&self, suffix: &str) -> Self {
        Self {
            field: format!("{}{suffix}", self.field),
            ..*self
        }
    }

    fn create_error(&self, message: impl std::fmt::Display) -> ManifestError {
        let field = self.field.trim_start_matches('.');
        self.file_location
            .locate_field(field)
            .create_error(format!("{field}: {message}"))
    }

    /// Iterates over the strings in `list`, the value of this field, with their locations.
    fn list_entries<'v>(&self, list: &'v Value) -> impl Iterator<Item = (Self, &'v str)> {
        let entries = as_items(list).iter().enumerate();
        entries.filter_map(|(index, entry)| {
            Some((self.append_path(&format!("[{index}]")), entry.as_str()?))
        })
    }

    /// Returns the path of `entry`, which must be local and must exist.
    fn resolve_entry(&self, entry: &str) -> Result<PathBuf, ManifestError> {
        if is_remote(entry) {
            return Err(self.create_error(describe_remote()));
        }
        let path = self.directory.join(entry);
        path.metadata()
            .map_err(|cause| self.create_error(describe_unreadable_entry(entry, &cause)))?;
        Ok(path)
    }
}

impl PreflightChecker {
    fn check_directory(&mut self, directory: &Path, depth: usize) -> Result<(), ManifestError> {
        if !self.visited.insert(
            directory
                .canonicalize()
                .map_err(|cause| ManifestError::new(directory.display(), 0, cause))?,
        ) {
            return Ok(());
        }
        let (kustomization, file_location) = read_kustomization(directory)?;
        if depth >= MAX_DEPTH {
            return Err(file_location.create_error(describe_nesting_limit()));
        }
        self.detect_secrets(file_location.text().as_bytes());
        for (key, value) in kustomization.as_object().into_iter().flatten() {
            let location = FieldLocation {
                directory,
                file_location: &file_location,
                field: key.clone(),
            };
            match classify_field(key)
                .ok_or_else(|| location.create_error("unknown kustomization field"))?
            {
                FieldRole::Inline => {}
                FieldRole::Files => self.check_files(&location, value)?,
                FieldRole::Resources => {
                    for (location, entry) in location.list_entries(value) {
                        match location.resolve_entry(entry)? {
                            path if path.is_dir() => self.check_directory(&path, depth + 1)?,
                            path => self.scan_file(&path)?,
                        }
                    }
                }
                FieldRole::Plugins => {
                    location
                        .list_entries(value)
                        .try_for_each(|(location, entry)| {
                            self.check_plugins(&location, entry, depth)
                        })?;
                }
                FieldRole::Helm if as_items(value).is_empty() => {}
                FieldRole::Helm => {
                    return Err(location
                        .create_error(format!("-k does not run Helm; {USE_KUSTOMIZE_HINT}")));
                }
            }
        }
        Ok(())
    }

    /// Checks the strings in `value`, and recursively in its fields that can contain a path.
    fn check_files(
        &mut self,
        location: &FieldLocation,
        value: &Value,
    ) -> Result<(), ManifestError> {
        match value {
            Value::String(entry) => {
                // The entry of a generator's `files` may be `KEY=PATH`.
                let keyed_path = entry
                    .split_once('=')
                    .filter(|_| fold_case(&location.field).contains(".files["));
                for path in [entry.as_str()]
                    .into_iter()
                    .chain(keyed_path.map(|(_, path)| path))
                {
                    // Git cannot supply a single file, and `logo@2x/a.png` is a valid local path.
                    if has_url_scheme(path) {
                        return Err(location.create_error(describe_remote()));
                    }
                    self.scan_file(&location.directory.join(path))?;
                }
            }
            Value::Array(list) => {
                for (index, item) in list.iter().enumerate() {
                    self.check_files(&location.append_path(&format!("[{index}]")), item)?;
                }
            }
            Value::Object(map) => {
                const PATH_FIELDS: [&str; 7] = [
                    "path",
                    "paths",
                    "files",
                    "env",
                    "envs",
                    "replacements",
                    "targetfilepath",
                ];
                for (key, child) in map
                    .iter()
                    .filter(|(key, _)| PATH_FIELDS.contains(&fold_case(key).as_str()))
                {
                    self.check_files(&location.append_path(&format!(".{key}")), child)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Checks `entry`: inline plugin configuration, a file, or a kustomization that builds one.
    fn check_plugins(
        &mut self,
        location: &FieldLocation,
        entry: &str,
        depth: usize,
    ) -> Result<(), ManifestError> {
        // Inline configuration is a YAML map, so it contains a colon.
        let is_inline = entry.contains(':') && !is_remote(entry);
        let configurations = if is_inline {
            let documents = parse_manifests_with_dialect("", entry, ManifestDialect::Kustomize)
                .map_err(|cause| location.create_error(cause))?;
            let file_location = location.file_location.locate_field(&location.field);
            documents
                .into_iter()
                .map(|document| ManifestDocument {
                    location: file_location.clone(),
                    ..document
                })
                .collect()
        } else {
            self.load_plugins(location, &location.resolve_entry(entry)?, depth)?
        };
        for ManifestDocument {
            object,
            location: file_location,
        } in &configurations
        {
            if object.api_version() != "builtin" || object.kind() == "HelmChartInflationGenerator" {
                let message = format!(
                    "-k does not run the plugin {}; {USE_KUSTOMIZE_HINT}",
                    escape_control_chars(object.kind())
                );
                return Err(location.create_error(message));
            }
            self.detect_secrets(object.to_string().as_bytes());
            self.check_files(
                &FieldLocation {
                    directory: location.directory,
                    file_location,
                    field: String::new(),
                },
                object,
            )?;
        }
        Ok(())
    }

    fn load_plugins(
        &mut self,
        location: &FieldLocation,
        path: &Path,
        depth: usize,
    ) -> Result<Vec<ManifestDocument>, ManifestError> {
        if !path.is_dir() {
            let name = path.to_string_lossy();
            return parse_manifests_with_dialect(
                &name,
                &decode_text(&name, &read_bytes(path)?)?,
                ManifestDialect::Kustomize,
            );
        }
        // Patches can rewrite the paths in a configuration, so the build output is checked.
        self.check_directory(path, depth + 1)?;
        build_kustomization_in_process(path, &self.size_counter).map_err(|error| match error {
            KustomizeBuildError::Invalid(error) => error,
            KustomizeBuildError::Unsupported(error) => location.create_error(format!(
                "cannot validate the plugin configuration ({error}); {USE_KUSTOMIZE_HINT}"
            )),
        })
    }

    fn scan_file(&mut self, path: &Path) -> Result<(), ManifestError> {
        if self.secret_presence == SecretPresence::NoSecrets && path.is_file() {
            self.detect_secrets(&read_bytes(path)?);
        }
        Ok(())
    }

    /// Searches the raw text, since kustomize may quote a file that does not parse.
    fn detect_secrets(&mut self, text: &[u8]) {
        static PATTERN: LazyLock<Option<Regex>> =
            LazyLock::new(|| Regex::new(r"(?i-u)secretGenerator|stringData|kind\W+Secret\b").ok());
        // NUL bytes indicate UTF-16, which the pattern cannot match, so assume a Secret.
        if text.contains(&0)
            || PATTERN
                .as_ref()
                .is_none_or(|pattern| pattern.is_match(text))
        {
            self.secret_presence = SecretPresence::HasSecrets;
        }
    }
}
