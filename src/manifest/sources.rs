//! Loads manifests from files, directories and standard input, like kubectl's `-f` and `-k`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::{
    MAX_FILE_BYTES, ManifestDocument, ManifestError, check_unique_keys, kustomize, parse_manifests,
};
use crate::api::object::ObjectExt;

const LOCAL_CONFIG_ANNOTATION: &str = "config.kubernetes.io/local-config";
const STDIN_NAME: &str = "<stdin>";

/// Returns the path of the kustomize executable, or the reason why it is unavailable.
pub type KustomizeLocator = fn() -> Result<PathBuf, String>;

fn find_kustomize_on_path() -> Result<PathBuf, String> {
    which::which("kustomize").map_err(|error| error.to_string())
}

/// The inputs to load objects from.
#[derive(Clone, Debug, Default)]
pub struct ManifestSources {
    /// Files and directories; `-` is standard input.
    pub files: Vec<PathBuf>,
    /// Whether to read subdirectories.
    pub recursive: bool,
    /// The directory of a kustomization.
    pub kustomization: Option<PathBuf>,
    /// Whether to keep objects annotated `config.kubernetes.io/local-config`.
    pub include_local_config: bool,
    /// Called only if `kustomization` cannot be built in process. `None` searches `PATH`.
    pub kustomize_locator: Option<KustomizeLocator>,
}

impl ManifestSources {
    /// Loads all objects in input order. Fails at the first error.
    pub fn load_documents(&self) -> Result<Vec<ManifestDocument>, ManifestError> {
        let mut documents = Vec::new();
        if let Some(directory) = &self.kustomization {
            let locator = self.kustomize_locator.unwrap_or(find_kustomize_on_path);
            documents = kustomize::build_kustomization(directory, locator)?;
        }
        for path in &self.files {
            if path.as_os_str() == "-" {
                documents.extend(parse_manifests(
                    STDIN_NAME,
                    &decode_text(
                        STDIN_NAME,
                        &read_bytes_with_size_limit(STDIN_NAME, std::io::stdin())?,
                    )?,
                )?);
                continue;
            }
            for file in self.expand_path(path)? {
                documents.extend(parse_manifests(
                    &file.to_string_lossy(),
                    &read_text(&file)?,
                )?);
            }
        }
        if !self.include_local_config {
            documents.retain(|document| {
                document
                    .object
                    .get_annotation(LOCAL_CONFIG_ANNOTATION)
                    .is_none_or(|value| value == "false")
            });
        }
        check_unique_keys(&documents)?;
        Ok(documents)
    }

    /// Returns `path` if it is a file, or else the manifest files in it, sorted by name.
    fn expand_path(&self, path: &Path) -> Result<Vec<PathBuf>, ManifestError> {
        if !path.is_dir() {
            if !path.exists() && path.to_string_lossy().contains("://") {
                return Err(ManifestError::new(
                    path.display(),
                    0,
                    "URLs are not supported; download the file, or pipe it to -f -",
                ));
            }
            return Ok(vec![path.to_owned()]);
        }
        let mut files = Vec::new();
        let max_depth = if self.recursive { usize::MAX } else { 1 };
        for entry in walkdir::WalkDir::new(path)
            .max_depth(max_depth)
            .sort_by_file_name()
            .into_iter()
            // A chart's files are not manifests. An Application beside it can name it as its source.
            .filter_entry(|entry| {
                entry.depth() == 0
                    || !entry.file_type().is_dir()
                    || !entry.path().join("Chart.yaml").is_file()
            })
        {
            let file = entry
                .map_err(|error| ManifestError::new(path.display(), 0, error))?
                .into_path();
            if file.extension().is_some_and(|extension| {
                extension == "yaml" || extension == "yml" || extension == "json"
            }) && !file.is_dir()
            {
                files.push(file);
            }
        }
        Ok(files)
    }
}

pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>, ManifestError> {
    let name = path.to_string_lossy();
    let file = File::open(path).map_err(|error| ManifestError::new(&name, 0, error))?;
    check_size(&name, file.metadata().map_or(0, |metadata| metadata.len()))?;
    read_bytes_with_size_limit(&name, file)
}

pub(crate) fn read_text(path: &Path) -> Result<String, ManifestError> {
    decode_text(&path.to_string_lossy(), &read_bytes(path)?)
}

fn read_bytes_with_size_limit(name: &str, input: impl Read) -> Result<Vec<u8>, ManifestError> {
    let mut bytes = Vec::new();
    input
        .take(MAX_FILE_BYTES + 1)
        .read_to_end(&mut bytes)
        .map_err(|error| ManifestError::new(name, 0, error))?;
    check_size(name, bytes.len() as u64).map(|()| bytes)
}

fn check_size(name: &str, bytes: u64) -> Result<(), ManifestError> {
    if bytes > MAX_FILE_BYTES {
        return Err(ManifestError::new(
            name,
            0,
            format!(
                "the input exceeds the size limit of {} MiB",
                MAX_FILE_BYTES >> 20
            ),
        ));
    }
    Ok(())
}

pub(crate) fn decode_text(name: &str, bytes: &[u8]) -> Result<String, ManifestError> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        let line = text
            .lines()
            .position(|line| line.contains(char::REPLACEMENT_CHARACTER))
            .map_or(0, |index| index + 1);
        return Err(ManifestError::new(
            name,
            line,
            format!(
                "invalid {} byte sequence; save the file as UTF-8",
                encoding.name()
            ),
        ));
    }
    Ok(text.into_owned())
}
