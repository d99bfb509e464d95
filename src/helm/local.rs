//! Uses helm on a user's files: packages a chart, and merges `--values` and `--set`.

use std::fs;
use std::path::Path;

use serde_json::Value;

use super::{RenderError, Renderer, create_work_directory, process, read_packaged_chart};
use crate::application::archive::{pack_files, parse_chart_metadata, unpack_files};
use crate::manifest::read_bytes;

/// Precedes the values in the output of the chart that prints them.
const VALUES_PREFIX: &str = "values: ";

impl Renderer {
    /// Returns the archive of the chart directory or `.tgz` file at `path`. The archive has no
    /// timestamps, so an unchanged chart has an unchanged digest.
    pub(crate) async fn package_chart(&self, path: &Path) -> Result<Vec<u8>, RenderError> {
        let archive = if path.is_dir() {
            let directory = create_work_directory()?;
            let executable = self.locate_executable().await?;
            let mut command = process::build_command(&executable, directory.path());
            command
                .args(["package", "--destination=output"])
                .arg(std::path::absolute(path)?);
            process::run_with_limits(command, &[], self.limits)
                .await
                .map_err(|error| format!("{}: helm package {error}", path.display()))?;
            read_packaged_chart(&directory.path().join("output"))?
        } else {
            read_bytes(path).map_err(|error| error.to_string())?
        };
        let repack_archive = || {
            let files = unpack_files(&archive)?;
            parse_chart_metadata(&files)?;
            pack_files(&files)
        };
        Ok(repack_archive().map_err(|cause| format!("{}: {cause}", path.display()))?)
    }

    /// Returns the values that helm computes from `flags`, such as `--values=FILE` and `--set=K=V`.
    pub(crate) async fn merge_value_flags(&self, flags: &[String]) -> Result<Value, RenderError> {
        let directory = create_work_directory()?;
        let chart_directory = directory.path().join("chart");
        fs::create_dir_all(chart_directory.join("templates"))?;
        fs::write(
            chart_directory.join("Chart.yaml"),
            "{apiVersion: v2, name: values, version: 1.0.0}",
        )?;
        fs::write(
            chart_directory.join("templates/values.yaml"),
            [VALUES_PREFIX, "{{ toJson .Values }}"].concat(),
        )?;
        let executable = self.locate_executable().await?;
        let mut command = process::build_command(&executable, directory.path());
        command
            .current_dir(".")
            .arg("template")
            .arg(chart_directory)
            .args(flags);
        let stdout = process::run_with_limits(command, &[], self.limits)
            .await
            .map_err(|error| format!("cannot merge the values: helm {error}"))?;
        let stdout = String::from_utf8_lossy(&stdout);
        let json = stdout
            .lines()
            .find_map(|line| line.strip_prefix(VALUES_PREFIX));
        Ok(serde_json::from_str(json.unwrap_or_default())
            .map_err(|error| format!("cannot decode the merged values: {error}"))?)
    }
}
