//! The flags that select manifest files: `-f`, `-k` and `-R`.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::ensure;

use crate::manifest::{ManifestDocument, ManifestSources};
use crate::runtime::stderr::print_stderr;

#[derive(clap::Args, Clone, Debug, Default)]
pub(crate) struct ManifestArgs {
    /// YAML or JSON files, or directories of them; `-` is standard input
    #[arg(short = 'f', long = "filename", value_name = "PATH", num_args = 1..)]
    pub(crate) files: Vec<PathBuf>,
    /// Also read subdirectories
    #[arg(short = 'R', long)]
    pub(crate) recursive: bool,
    /// A kustomization directory to build
    #[arg(short = 'k', long = "kustomize", value_name = "DIR")]
    pub(crate) kustomization: Option<PathBuf>,
    /// Include objects annotated config.kubernetes.io/local-config
    #[arg(long)]
    pub(crate) include_local_config: bool,
}

impl ManifestArgs {
    /// Whether neither `-f` nor `-k` was given.
    pub(crate) fn is_empty(&self) -> bool {
        self.files.is_empty() && self.kustomization.is_none()
    }

    pub(crate) fn to_sources(&self) -> ManifestSources {
        let Self {
            files,
            recursive,
            kustomization,
            include_local_config,
        } = self.clone();
        ManifestSources {
            files,
            recursive,
            kustomization,
            include_local_config,
            kustomize_locator: Some(crate::sandbox::executables::locate_kustomize),
        }
    }

    /// Loads the manifests. Fails if `-f` or `-k` is set but yields no objects.
    pub(crate) fn load_documents(&self) -> anyhow::Result<Vec<ManifestDocument>> {
        let mut documents = self.to_sources().load_documents()?;
        super::app::bundles::resolve_bundle_paths(&mut documents)?;
        let paths = self
            .files
            .iter()
            .chain(&self.kustomization)
            .map(|path| path.display().to_string());
        let has_directory = self.files.iter().any(|path| path.is_dir());
        let hint = if has_directory && !self.recursive {
            "; pass -R to read subdirectories"
        } else {
            ""
        };
        ensure!(
            self.is_empty() || !documents.is_empty(),
            "no objects in {}{hint}",
            paths.collect::<Vec<_>>().join(", ")
        );
        let loaded_files: HashSet<&str> = documents
            .iter()
            .map(|document| &*document.location.file)
            .collect();
        for file in self
            .files
            .iter()
            .filter(|path| path.is_file() && !loaded_files.contains(&*path.to_string_lossy()))
        {
            print_stderr!("note: no objects in {}", file.display());
        }
        Ok(documents)
    }
}
