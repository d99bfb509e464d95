//! A kustomization root, and the restrictions on the files that it may read.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::KustomizeBuildError;
use super::spec::{Kustomization, USE_KUSTOMIZE_HINT};
use crate::manifest::sources::{decode_text, read_bytes, read_text};
use crate::manifest::{
    FinalLineBreak, MAX_FILE_BYTES, ManifestError, SourceLocation, parse_single_document,
};

const KUSTOMIZATION_FILE_NAMES: [&str; 3] =
    ["kustomization.yaml", "kustomization.yml", "Kustomization"];
/// The minimum size counted per file, which bounds the number of included bases.
const MIN_ACCOUNTED_FILE_BYTES: u64 = 2048;

/// The bytes that one build has read or copied. A base is counted once per inclusion.
#[derive(Default)]
pub(crate) struct BuildSizeCounter(Cell<u64>);

pub(crate) struct KustomizationDirectory<'a> {
    pub(crate) spec: Kustomization,
    /// The canonical path.
    pub(crate) root: PathBuf,
    /// The path as specified, for messages.
    path: PathBuf,
    location: SourceLocation,
    size_counter: &'a BuildSizeCounter,
}

impl<'a> KustomizationDirectory<'a> {
    pub(crate) fn from_path(
        path: &Path,
        size_counter: &'a BuildSizeCounter,
    ) -> Result<Self, KustomizeBuildError> {
        let (value, location) = read_kustomization(path)?;
        let root = path
            .canonicalize()
            .map_err(|cause| ManifestError::new(path.display(), 0, cause))?;
        let directory = Self {
            spec: Kustomization::from_value(value, &location)?,
            root,
            path: path.to_owned(),
            location,
            size_counter,
        };
        directory.add_build_size(
            "resources",
            MIN_ACCOUNTED_FILE_BYTES.max(directory.location.get_file_size() as u64),
        )?;
        Ok(directory)
    }

    pub(crate) fn is_directory_entry(&self, entry: &str) -> bool {
        self.root.join(entry).is_dir()
    }

    pub(crate) fn open_base(&self, field: &str, entry: &str) -> Result<Self, KustomizeBuildError> {
        self.root
            .join(entry)
            .metadata()
            .map_err(|cause| self.create_error(field, describe_unreadable_entry(entry, &cause)))?;
        Self::from_path(&self.path.join(entry), self.size_counter)
    }

    /// The location of the kustomization file, which generated objects also use.
    pub(crate) fn location(&self) -> &SourceLocation {
        &self.location
    }

    /// Creates an error at `field` of the kustomization file.
    pub(crate) fn create_error(
        &self,
        field: &str,
        message: impl std::fmt::Display,
    ) -> ManifestError {
        self.location
            .locate_field(field)
            .create_error(format!("{field}: {message}"))
    }

    pub(crate) fn add_build_size(&self, field: &str, bytes: u64) -> Result<(), ManifestError> {
        self.size_counter.0.set(self.size_counter.0.get() + bytes);
        if self.size_counter.0.get() > MAX_FILE_BYTES {
            return Err(self.create_error(
                field,
                format!(
                    "the build exceeds the size limit of {} MiB",
                    MAX_FILE_BYTES >> 20
                ),
            ));
        }
        Ok(())
    }

    /// Reads the file `entry`, which `field` refers to. As in kustomize it must be under the root,
    /// so that a base cannot read arbitrary files.
    pub(crate) fn read_file(&self, field: &str, entry: &str) -> Result<Vec<u8>, ManifestError> {
        let file =
            self.root.join(entry).canonicalize().map_err(|error| {
                self.create_error(field, describe_unreadable_entry(entry, &error))
            })?;
        if !file.starts_with(&self.root) {
            return Err(self.create_error(
                field,
                format!("{entry} is outside the kustomization directory"),
            ));
        }
        let bytes = read_bytes(&file)
            .map_err(|error| self.create_error(field, format!("{entry}: {}", error.message)))?;
        self.add_build_size(field, MIN_ACCOUNTED_FILE_BYTES.max(bytes.len() as u64))?;
        Ok(bytes)
    }

    /// Returns the display name and the content of the text file `entry`.
    pub(crate) fn read_text(
        &self,
        field: &str,
        entry: &str,
    ) -> Result<(String, String), ManifestError> {
        let name = self.path.join(entry).to_string_lossy().into_owned();
        let text = decode_text(&name, &self.read_file(field, entry)?)?;
        Ok((name, text))
    }
}

/// Parses the kustomization file in `directory`.
pub(crate) fn read_kustomization(
    directory: &Path,
) -> Result<(Value, SourceLocation), ManifestError> {
    let create_error = |message: &str| ManifestError::new(directory.display(), 0, message);
    let metadata = directory.metadata().map_err(|error| {
        create_error(&describe_unreadable_entry(
            &directory.to_string_lossy(),
            &error,
        ))
    })?;
    let mut files = KUSTOMIZATION_FILE_NAMES
        .iter()
        .map(|name| directory.join(name))
        .filter(|file| file.is_file());
    let file = match (files.next(), files.next()) {
        (Some(file), None) => file,
        (Some(_), Some(_)) => {
            return Err(create_error(
                "the directory contains more than one kustomization file",
            ));
        }
        (None, _) if metadata.is_file() => {
            return Err(create_error(
                "-k requires a directory, but the path is a file",
            ));
        }
        (None, _) => return Err(create_error("the directory contains no kustomization.yaml")),
    };
    parse_single_document(
        &file.to_string_lossy(),
        &read_text(&file)?,
        FinalLineBreak::Absent,
    )?
    .ok_or_else(|| ManifestError::new(file.display(), 0, "the kustomization file is empty"))
}

/// Whether `entry` is a URL. Go's parser does not require slashes after `http:`.
pub(crate) fn has_url_scheme(entry: &str) -> bool {
    static PATTERN: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(r"(?i)^(https?:|[a-z][a-z0-9+.-]*://)").ok());
    PATTERN
        .as_ref()
        .is_none_or(|pattern| pattern.is_match(entry))
}

/// Whether kustomize would download or clone `entry`, even if a local directory has that name.
pub(crate) fn is_remote(entry: &str) -> bool {
    static PATTERN: LazyLock<Option<Regex>> = LazyLock::new(|| {
        Regex::new(r"(?i)^(git::|github\.com[/:]|[a-z][a-z0-9-]*@.*[/:])|\?(ref|version)=").ok()
    });
    has_url_scheme(entry)
        || PATTERN
            .as_ref()
            .is_none_or(|pattern| pattern.is_match(entry))
}

/// The message omits the reference, since a URL may contain credentials.
pub(crate) fn describe_remote() -> String {
    format!("remote references are not supported; {USE_KUSTOMIZE_HINT}")
}

pub(crate) fn describe_unreadable_entry(entry: &str, error: &std::io::Error) -> String {
    if is_remote(entry) {
        describe_remote()
    } else {
        format!("cannot read {entry}: {error}")
    }
}
