//! `pennant examples`: the `policies` directory, embedded so that no source checkout is needed.

use std::path::Path;

use anyhow::Context;
use include_dir::{Dir, DirEntry, File, include_dir};

use super::app::bundles::attach_bundle;
use super::write_stdout;
use crate::application::archive::{ArchiveFiles, pack_files};
use crate::manifest::{self, ManifestDocument, SourceLocation};

static EXAMPLES_DIRECTORY: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/policies");

/// Each example that needs the objects of another.
const EXAMPLE_DEPENDENCIES: [(&str, &str); 1] = [("tour", "databases")];

#[derive(clap::Args)]
pub(crate) struct ExamplesArgs {
    /// The example to print, such as quickstart [default: list the names]
    name: Option<String>,
}

pub(crate) fn run_examples(ExamplesArgs { name }: ExamplesArgs) -> anyhow::Result<()> {
    let Some(name) = name else {
        return write_stdout(list_example_names(&EXAMPLES_DIRECTORY).join("\n") + "\n");
    };
    let mut texts = Vec::new();
    for file in list_files_with_dependencies(&name)? {
        let text = String::from_utf8_lossy(file.contents());
        // A path in the binary means nothing to `apply`, so such a file is printed with its bundles.
        if parse_file(file)?
            .iter()
            .any(|document| get_bundle_path(document).is_some())
        {
            texts.extend(
                load_file(file)?
                    .iter()
                    .map(|document| manifest::to_yaml(&document.object)),
            );
        } else {
            texts.push(text.into_owned());
        }
    }
    write_stdout(texts.join("---\n"))
}

pub(crate) fn load_example(name: &str) -> anyhow::Result<Vec<ManifestDocument>> {
    let mut documents = Vec::new();
    for file in list_files_with_dependencies(name)? {
        documents.extend(load_file(file)?);
    }
    Ok(documents)
}

fn parse_file(file: &File<'_>) -> anyhow::Result<Vec<ManifestDocument>> {
    Ok(manifest::parse_manifests(
        &file.path().to_string_lossy(),
        &String::from_utf8_lossy(file.contents()),
    )?)
}

fn get_bundle_path(document: &ManifestDocument) -> Option<&str> {
    document.object["spec"]["source"]["bundle"]["path"].as_str()
}

/// Parses `file`, and appends the Secrets of the embedded charts that its applications refer to.
fn load_file(file: &File<'_>) -> anyhow::Result<Vec<ManifestDocument>> {
    let mut documents = parse_file(file)?;
    let mut secrets = Vec::new();
    for document in &mut documents {
        let Some(path) = get_bundle_path(document).map(|path| file.path().with_file_name(path))
        else {
            continue;
        };
        let chart = EXAMPLES_DIRECTORY
            .get_dir(&path)
            .with_context(|| format!("no chart {}", path.display()))?;
        let mut files = ArchiveFiles::new();
        collect_files(chart, "chart", &mut files);
        let archive = pack_files(&files).map_err(anyhow::Error::msg)?;
        secrets.extend(attach_bundle(&mut document.object, &archive));
    }
    let location = SourceLocation::from_name(&file.path().to_string_lossy());
    documents.extend(secrets.into_iter().map(|object| ManifestDocument {
        object,
        location: location.clone(),
    }));
    Ok(documents)
}

/// Adds the files under `directory` to `files`, with `prefix` in place of its path.
fn collect_files(directory: &Dir<'_>, prefix: &str, files: &mut ArchiveFiles) {
    for entry in directory.entries() {
        let path = format!(
            "{prefix}/{}",
            entry.path().file_name().unwrap_or_default().display()
        );
        match entry {
            DirEntry::Dir(subdirectory) => collect_files(subdirectory, &path, files),
            DirEntry::File(file) => _ = files.insert(path, file.contents().to_vec()),
        }
    }
}

fn list_files_with_dependencies(name: &str) -> anyhow::Result<Vec<&'static File<'static>>> {
    let dependencies = EXAMPLE_DEPENDENCIES
        .iter()
        .filter(|(example, _)| *example == name.trim_end_matches('/'));
    let names = dependencies
        .map(|(_, dependency)| *dependency)
        .chain([name]);
    Ok(names
        .map(find_example_files)
        .collect::<anyhow::Result<Vec<_>>>()?
        .concat())
}

fn is_manifest(file: &&File<'_>) -> bool {
    file.path()
        .extension()
        .is_some_and(|extension| extension == "yaml")
}

/// Returns the manifests directly in the directory `name`, sorted by path, or the file `name`.yaml.
fn find_example_files(name: &str) -> anyhow::Result<Vec<&'static File<'static>>> {
    let mut files: Vec<_> = match EXAMPLES_DIRECTORY.get_dir(name.trim_end_matches('/')) {
        Some(directory) => directory.files().filter(is_manifest).collect(),
        None => EXAMPLES_DIRECTORY
            .get_file(Path::new(name).with_extension("yaml"))
            .into_iter()
            .collect(),
    };
    files.sort_by_key(|file| file.path());
    anyhow::ensure!(
        !files.is_empty(),
        "no example {name:?}; `pennant examples` lists the names"
    );
    Ok(files)
}

fn list_example_names(directory: &Dir<'_>) -> Vec<String> {
    let mut names = Vec::new();
    for entry in directory.entries() {
        let is_example = match entry {
            DirEntry::Dir(chart) if chart.contains(chart.path().join("Chart.yaml")) => false,
            DirEntry::Dir(subdirectory) => {
                names.extend(list_example_names(subdirectory));
                subdirectory.files().any(|file| is_manifest(&file))
            }
            DirEntry::File(file) => is_manifest(&file),
        };
        names.extend(is_example.then(|| entry.path().with_extension("").display().to_string()));
    }
    names.sort();
    names.dedup();
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn examples_load_and_quickstart_matches_source_directory() {
        for name in list_example_names(&EXAMPLES_DIRECTORY) {
            assert!(!load_example(&name).unwrap().is_empty(), "{name}");
        }
        let files = vec![Path::new(env!("CARGO_MANIFEST_DIR")).join("policies/quickstart")];
        let on_disk = manifest::ManifestSources {
            files,
            ..Default::default()
        }
        .load_documents()
        .unwrap();
        let to_objects = |documents: Vec<ManifestDocument>| {
            Vec::from_iter(documents.into_iter().map(|document| document.object))
        };
        assert_eq!(
            to_objects(load_example("quickstart").unwrap()),
            to_objects(on_disk)
        );
        assert!(
            load_example("../src")
                .unwrap_err()
                .to_string()
                .contains("no example")
        );
    }
}
