//! Gzipped tar archives, which is the format of packaged charts and of bundles.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use serde_json::Value;

use super::references::TemplateReferences;
use crate::manifest::parse_yaml;

/// The limit on a compressed chart or bundle.
pub(crate) const MAX_ARCHIVE_BYTES: usize = 16 << 20;
/// The limit on the files of an archive, including those of its nested archives. It is helm's.
const MAX_UNPACKED_BYTES: usize = 100 << 20;
const MAX_NESTING_DEPTH: usize = 8;

/// The content of each regular file, by path.
pub(crate) type ArchiveFiles = BTreeMap<String, Vec<u8>>;

/// Compresses `bytes` with gzip. Equal inputs give equal outputs.
pub(crate) fn compress(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    // A write to a `Vec` cannot fail.
    let written = encoder.write_all(bytes);
    written.and_then(|()| encoder.finish()).unwrap_or_default()
}

/// Decompresses gzip data. Fails if the result exceeds `max_bytes`.
pub(crate) fn decompress(bytes: &[u8], max_bytes: usize) -> Result<Vec<u8>, String> {
    let mut output = Vec::new();
    MultiGzDecoder::new(bytes)
        .take(max_bytes as u64 + 1)
        .read_to_end(&mut output)
        .map_err(|error| format!("invalid gzip data: {error}"))?;
    if output.len() > max_bytes {
        return Err(format!(
            "the decompressed data exceeds the size limit of {max_bytes} bytes"
        ));
    }
    Ok(output)
}

/// Packs `files` without timestamps or owners, so that equal files give equal archives.
pub(crate) fn pack_files(files: &ArchiveFiles) -> Result<Vec<u8>, String> {
    let build_tar = || {
        let mut builder = tar::Builder::new(Vec::new());
        for (path, content) in files {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            header.set_mode(0o644);
            builder.append_data(&mut header, path, content.as_slice())?;
        }
        builder.into_inner()
    };
    let tar = build_tar().map_err(|error| format!("cannot build the archive: {error}"))?;
    let archive = compress(&tar);
    if archive.len() > MAX_ARCHIVE_BYTES || tar.len() > MAX_UNPACKED_BYTES {
        return Err(format!(
            "the archive exceeds the size limit of {} MiB compressed or {} MiB uncompressed",
            MAX_ARCHIVE_BYTES >> 20,
            MAX_UNPACKED_BYTES >> 20
        ));
    }
    Ok(archive)
}

/// Reads the files of `archive` into memory.
pub(crate) fn unpack_files(archive: &[u8]) -> Result<ArchiveFiles, String> {
    unpack_files_with_limit(archive, &mut { MAX_UNPACKED_BYTES })
}

fn unpack_files_with_limit(
    archive: &[u8],
    remaining_bytes: &mut usize,
) -> Result<ArchiveFiles, String> {
    let tar = decompress(archive, *remaining_bytes)?;
    *remaining_bytes -= tar.len();
    let read_files = || {
        let mut files = ArchiveFiles::new();
        for entry in tar::Archive::new(tar.as_slice()).entries()? {
            let mut entry = entry?;
            let entry_type = entry.header().entry_type();
            if entry_type.is_dir() || entry_type.is_pax_global_extensions() {
                continue;
            }
            // A sparse file can be larger than its archive.
            if !entry_type.is_file() {
                return Err(io::Error::other("an entry is not a regular file"));
            }
            let path = String::from_utf8_lossy(&entry.path_bytes()).replace('\\', "/");
            let mut content = Vec::new();
            entry.read_to_end(&mut content)?;
            if files.insert(path, content).is_some() {
                return Err(io::Error::other("two entries have the same path"));
            }
        }
        Ok(files)
    };
    read_files().map_err(|error| format!("invalid tar archive: {error}"))
}

/// Parses the top-level `Chart.yaml` in the `files` of a packaged chart.
pub(crate) fn parse_chart_metadata(files: &ArchiveFiles) -> Result<Value, String> {
    let (_, content) = files
        .iter()
        .find(|(path, _)| {
            path.split_once('/')
                .is_some_and(|(_, name)| name == "Chart.yaml")
        })
        .ok_or("the archive has no Chart.yaml")?;
    parse_yaml(&String::from_utf8_lossy(content)).map_err(|error| format!("Chart.yaml: {error}"))
}

/// What a render needs to know about the files of a chart and its subcharts.
#[derive(Default)]
pub(crate) struct ChartScan {
    /// Whether a values schema references another document, which helm would download or read from
    /// the file system.
    pub(crate) has_external_schema: bool,
    pub(crate) references: TemplateReferences,
}

impl ChartScan {
    pub(crate) fn from_files(files: &ArchiveFiles) -> Result<Self, String> {
        let mut scan = Self::default();
        scan.add_files(files, 0, &mut { MAX_UNPACKED_BYTES })?;
        Ok(scan)
    }

    fn add_files(
        &mut self,
        files: &ArchiveFiles,
        depth: usize,
        remaining_bytes: &mut usize,
    ) -> Result<(), String> {
        if depth > MAX_NESTING_DEPTH {
            return Err(format!(
                "subchart archives are nested more than {MAX_NESTING_DEPTH} levels deep"
            ));
        }
        for (path, content) in files {
            if path.contains("values.schema.json") {
                self.has_external_schema |= serde_json::from_slice(content)
                    .map_or(true, |schema| has_external_uri(&schema));
            } else if is_subchart_archive(path, content) {
                let files = unpack_files_with_limit(content, remaining_bytes)?;
                self.add_files(&files, depth + 1, remaining_bytes)?;
            } else if path.contains("/templates/") || !is_documentation_or_crd(path) {
                self.references.scan_text(content);
            }
        }
        Ok(())
    }
}

fn is_subchart_archive(path: &str, content: &[u8]) -> bool {
    path.contains("/charts/") && path.contains(".tgz") && content.starts_with(&[0x1f, 0x8b])
}

/// Applies `rewrite` to the text files of a chart that [`ChartScan`] has accepted, and to those of
/// its subcharts.
pub(crate) fn rewrite_chart_text(
    archive: &[u8],
    rewrite: &dyn Fn(&str) -> String,
) -> Result<Vec<u8>, String> {
    let mut files = unpack_files(archive)?;
    for (path, content) in &mut files {
        if path.contains("values.schema.json") {
            continue;
        } else if is_subchart_archive(path, content) {
            *content = rewrite_chart_text(content, rewrite)?;
        } else if let Ok(text) = str::from_utf8(content) {
            *content = rewrite(text).into_bytes();
        }
    }
    pack_files(&files)
}

/// Such files mention API versions in prose.
fn is_documentation_or_crd(path: &str) -> bool {
    path.ends_with(".md") || path.split('/').rev().nth(1) == Some("crds")
}

fn has_external_uri(schema: &Value) -> bool {
    // The validator embeds the metaschemas of these drafts.
    let is_embedded_draft = |uri: &str| {
        let location = uri.trim_end_matches('#').split_once("://json-schema.org/");
        location.is_some_and(|(scheme, path)| {
            let drafts = [
                "",
                "draft-04/",
                "draft-06/",
                "draft-07/",
                "draft/2019-09/",
                "draft/2020-12/",
            ];
            matches!(scheme, "http" | "https")
                && path
                    .strip_suffix("schema")
                    .is_some_and(|draft| drafts.contains(&draft))
        })
    };
    match schema {
        Value::Object(fields) => fields
            .iter()
            .any(|(key, value)| match (key.as_str(), value) {
                ("$ref" | "$dynamicRef" | "$recursiveRef", Value::String(uri)) => {
                    !uri.starts_with('#')
                }
                ("$schema", Value::String(uri)) => !is_embedded_draft(uri),
                _ => has_external_uri(value),
            }),
        Value::Array(items) => items.iter().any(has_external_uri),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_files(path: &str, content: impl Into<Vec<u8>>) -> ArchiveFiles {
        ArchiveFiles::from([(path.to_owned(), content.into())])
    }

    #[test]
    fn archive_round_trips_long_paths_and_limits_decompression() {
        let files = build_files(&format!("web/{}.yaml", "a".repeat(200)), "content");
        assert_eq!(unpack_files(&pack_files(&files).unwrap()).unwrap(), files);
        assert_eq!(
            decompress(&compress(&[0; 101]), 100).unwrap_err(),
            "the decompressed data exceeds the size limit of 100 bytes"
        );
        assert!(unpack_files(b"text").unwrap_err().contains("invalid gzip"));
    }

    #[test]
    fn schema_scan_finds_external_references_in_subcharts() {
        for (schema, expected) in [
            (
                r##"{"$schema": "http://json-schema.org/draft-07/schema#", "$ref": "#/a"}"##,
                false,
            ),
            (
                r#"{"allOf": [{"$ref": "https://example.com/a.json"}]}"#,
                true,
            ),
            (r#"{"$ref": "other.json"}"#, true),
            (r#"{"$schema": "https://example.com/schema"}"#, true),
        ] {
            let subchart = pack_files(&build_files("db/values.schema.json", schema)).unwrap();
            let files = build_files("web/charts/db-1.0.0.tgz", subchart);
            assert_eq!(
                ChartScan::from_files(&files).map(|scan| scan.has_external_schema),
                Ok(expected),
                "{schema}"
            );
        }
    }
}
