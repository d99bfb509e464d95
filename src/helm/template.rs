//! Runs `helm template`, and compares its outputs to find generated and sensitive fields.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::Value;

use super::process::{self, ProcessError, ProcessLimits};
use super::source::PackagedChart;
use super::{MAX_OUTPUT_BYTES, RenderError, create_work_directory, run_blocking};
use crate::application::archive::rewrite_chart_text;
use crate::application::references::{ENCRYPTION_FUNCTION, TemplateReferences, disable_api_tests};
use crate::application::sensitive::annotate_sensitive_fields;
use crate::application::upgrade_hooks::OperationRenders;
use crate::application::values::format_integer_assignment;
use crate::application::{RenderOutput, RenderRequest, list_crd_api_versions, normalize_objects};
use crate::manifest::{ManifestError, parse_manifests};
use crate::runtime::client::escape_json_for_yaml;

const ARCHIVE_PATH: &str = "./chart.tgz";
const CRD_FLAG: &str = "--include-crds";
const SOURCE_PREFIX: &str = "# Source: ";

/// Renders one request from a copy of the chart in a temporary directory.
pub(super) struct TemplateRunner<'a> {
    executable: PathBuf,
    directory: tempfile::TempDir,
    chart: &'a PackagedChart,
    request: &'a RenderRequest,
    /// Those of the chart and of the values.
    references: TemplateReferences,
    limits: ProcessLimits,
}

impl<'a> TemplateRunner<'a> {
    pub(super) async fn new(
        executable: PathBuf,
        chart: &'a PackagedChart,
        request: &'a RenderRequest,
        limits: ProcessLimits,
    ) -> Result<Self, RenderError> {
        let directory = create_work_directory()?;
        let mut references = chart.scan.references.clone();
        references.scan_text(request.values.to_string().as_bytes());
        let unserved_apis = references.list_unserved_built_in_apis(&request.api_versions);
        let mut archive = chart.archive.clone();
        if !unserved_apis.is_empty() {
            let rewrite_chart = move || {
                rewrite_chart_text(&archive, &|text| disable_api_tests(text, &unserved_apis))
            };
            archive = run_blocking(rewrite_chart).await??;
        }
        fs::write(directory.path().join(ARCHIVE_PATH), archive)?;
        Ok(Self {
            references,
            executable,
            directory,
            chart,
            request,
            limits,
        })
    }

    /// `is_parallel` allows two helm processes at a time.
    pub(super) async fn render_output(
        &self,
        is_parallel: bool,
    ) -> Result<RenderOutput, RenderError> {
        let request = self.request;
        // helm prints the files in `crds/` first. They are not templates, so they are read once.
        let (mut renders, mut other_renders) = self
            .render_twice(&[CRD_FLAG.to_owned()], &[], is_parallel)
            .await?;
        let crd_count = (renders.install.len()).saturating_sub(other_renders.install.len());
        let crds: Vec<_> = renders.install.drain(..crd_count).collect();
        // `helm install` creates those CRDs before it renders, so templates see their APIs.
        let added_api_versions: Vec<_> = (crds.iter().flat_map(list_crd_api_versions))
            .filter(|api_version| self.references.can_read_api(api_version))
            .collect();
        let api_flags = self.format_missing_api_flags(&added_api_versions);
        if !api_flags.is_empty() {
            (renders, other_renders) = self
                .render_twice(&api_flags, &api_flags, is_parallel)
                .await?;
        }
        let split_hooks = renders.list_split_hooks(&other_renders);
        let redacted_objects = match &request.redacted_values {
            Some(values) => {
                let flags = [
                    api_flags.clone(),
                    vec!["--skip-schema-validation".to_owned()],
                ]
                .concat();
                match self.render_operations(values, &flags).await {
                    Ok(renders) => Some(renders.merge_hooks(&split_hooks)),
                    // A chart that rejects the placeholders does so every time, unlike a timeout.
                    Err(ProcessError::Failed(_)) => Some(Vec::new()),
                    Err(error) => return Err(convert_process_error(error)),
                }
            }
            None => None,
        };
        let plaintext_renders = (self.render_plaintexts(&api_flags).await?)
            .map(|renders| renders.map(|renders| renders.merge_hooks(&split_hooks)));
        let mut objects = crds;
        objects.extend(renders.merge_hooks(&split_hooks));
        let mut other_objects = other_renders.merge_hooks(&split_hooks);
        let mut output = RenderOutput {
            chart_name: self.chart.get_metadata_field("name"),
            chart_version: self.chart.get_metadata_field("version"),
            app_version: self.chart.get_metadata_field("appVersion"),
            api_tests: (self.references).list_api_tests(&request.api_versions, &added_api_versions),
            added_api_versions,
            split_hooks,
            objects,
            ..RenderOutput::default()
        };
        let request = request.clone();
        let compare_renders = move || -> Result<RenderOutput, RenderError> {
            let namespace = &request.namespace;
            other_objects.splice(..0, output.objects[..crd_count].iter().cloned());
            normalize_objects(&mut output.objects, &[], namespace);
            normalize_objects(&mut other_objects, &[], namespace);
            output.detect_generated_fields(&other_objects)?;
            output.identify_hashed_passwords(&request);
            if let Some(mut renders) = plaintext_renders {
                for objects in &mut renders {
                    normalize_objects(objects, &output.objects, namespace);
                }
                output.identify_plaintexts(&renders);
            }
            if let Some(mut redacted_objects) = redacted_objects {
                normalize_objects(&mut redacted_objects, &output.objects, namespace);
                annotate_sensitive_fields(&mut output.objects[crd_count..], &redacted_objects);
            }
            Ok(output)
        };
        run_blocking(compare_renders).await?
    }

    pub(super) async fn render_sample(
        &self,
        output: &RenderOutput,
    ) -> Result<RenderOutput, RenderError> {
        let api_flags = self.format_missing_api_flags(&output.added_api_versions);
        let mut objects = (self.render_objects(&api_flags).await?).merge_hooks(&output.split_hooks);
        normalize_objects(&mut objects, &output.objects, &self.request.namespace);
        Ok(RenderOutput {
            objects,
            ..RenderOutput::default()
        })
    }

    /// Renders twice with `cat` in place of `encryptAES`, if the chart uses that and still renders.
    /// No other render may follow, since this one replaces the archive.
    async fn render_plaintexts(
        &self,
        flags: &[String],
    ) -> Result<Option<[OperationRenders; 2]>, RenderError> {
        if !self.references.uses_encryption {
            return Ok(None);
        }
        let archive = fs::read(self.directory.path().join(ARCHIVE_PATH))?;
        let rewrite_chart =
            move || rewrite_chart_text(&archive, &|text| text.replace(ENCRYPTION_FUNCTION, "cat"));
        let archive = run_blocking(rewrite_chart).await??;
        fs::write(self.directory.path().join(ARCHIVE_PATH), archive)?;
        let values = (self.request.values.to_string()).replace(ENCRYPTION_FUNCTION, "cat");
        let values = serde_json::from_str(&values).unwrap_or_default();
        let render_values = || self.render_operations(&values, flags);
        match async { Ok([render_values().await?, render_values().await?]) }.await {
            Ok(renders) => Ok(Some(renders)),
            Err(ProcessError::Failed(_)) => Ok(None),
            Err(error) => Err(convert_process_error(error)),
        }
    }

    async fn render_twice(
        &self,
        flags: &[String],
        other_flags: &[String],
        is_parallel: bool,
    ) -> Result<(OperationRenders, OperationRenders), RenderError> {
        let (first, second) = (self.render_objects(flags), self.render_objects(other_flags));
        if is_parallel {
            tokio::try_join!(first, second)
        } else {
            Ok((first.await?, second.await?))
        }
    }

    /// helm's message can quote or transform any value. So if some are from Secrets, the reported
    /// error is that of a render with placeholders.
    async fn render_objects(&self, flags: &[String]) -> Result<OperationRenders, RenderError> {
        let result = self.render_operations(&self.request.values, flags).await;
        let (Err(ProcessError::Failed(_)), Some(values)) = (&result, &self.request.redacted_values)
        else {
            return result.map_err(convert_process_error);
        };
        Err(match self.run_helm(values, flags).await {
            Ok(_) => RenderError::from(
                "helm template failed because of a value from a Secret; its message is redacted"
                    .to_owned(),
            ),
            Err(error) => {
                let mut error = convert_process_error(error);
                error.message += " (values from Secrets were replaced with placeholders)";
                error
            }
        })
    }

    fn format_missing_api_flags(&self, api_versions: &[String]) -> Vec<String> {
        let mut missing = api_versions.to_vec();
        missing.retain(|api_version| !self.request.api_versions.contains(api_version));
        format_api_flags(&missing)
    }

    async fn render_operations(
        &self,
        values: &Value,
        flags: &[String],
    ) -> Result<OperationRenders, ProcessError> {
        let install = self.run_helm(values, flags).await?;
        let mut upgrade = None;
        if self.references.reads_operation {
            let mut flags = [flags, &["--is-upgrade".to_owned()]].concat();
            flags.retain(|flag| flag != CRD_FLAG);
            upgrade = match self.run_helm(values, &flags).await {
                // Some charts reject an upgrade for which `lookup` finds no password.
                Err(ProcessError::Failed(_)) => None,
                result => Some(result?),
            };
        }
        Ok(OperationRenders { install, upgrade })
    }

    async fn run_helm(&self, values: &Value, flags: &[String]) -> Result<Vec<Value>, ProcessError> {
        let request = self.request;
        let mut command = process::build_command(&self.executable, self.directory.path());
        command
            .args(["template", "--values=-", "--skip-tests"])
            .arg(format!("--namespace={}", request.namespace))
            .arg(format!("--kube-version={}", request.kube_version))
            .args(format_api_flags(&request.api_versions))
            // Validation would make the hub request a URL or read a file that the chart names.
            .args(
                self.chart
                    .scan
                    .has_external_schema
                    .then_some("--skip-schema-validation"),
            )
            .args(
                (request.integer_paths.iter())
                    .filter_map(|pointer| format_integer_assignment(values, pointer))
                    .map(|assignment| format!("--set={assignment}")),
            )
            .args(flags)
            .args(["--", &request.release_name, ARCHIVE_PATH]);
        let input = escape_json_for_yaml(values.to_string());
        let stdout = process::run_with_limits(command, input.as_bytes(), self.limits).await?;
        run_blocking(move || parse_helm_output(&String::from_utf8_lossy(&stdout)))
            .await
            .unwrap_or_else(|error| Err(error.to_string()))
            .map_err(ProcessError::Failed)
    }
}

fn format_api_flags(api_versions: &[String]) -> Vec<String> {
    let format_flag = |api_version| format!("--api-versions={api_version}");
    api_versions.iter().map(format_flag).collect()
}

fn convert_process_error(error: ProcessError) -> RenderError {
    use ProcessError::{Io, Terminated, Timeout};

    RenderError {
        message: format!("helm template {error}"),
        is_transient: matches!(error, Io(_) | Timeout(_) | Terminated),
    }
}

fn parse_objects(text: &str) -> Result<Vec<Value>, ManifestError> {
    let documents = parse_manifests("", text)?.into_iter();
    Ok(documents.map(|document| document.object).collect())
}

/// An error names the template that produced the invalid document.
fn parse_helm_output(text: &str) -> Result<Vec<Value>, String> {
    parse_objects(text).map_err(|error| {
        let preceding_lines = text.lines().take(error.line);
        let template = preceding_lines
            .filter_map(|line| line.strip_prefix(SOURCE_PREFIX))
            .last();
        let message = format!("{}: {}", template.unwrap_or("output"), error.message);
        process::format_message_text(&message)
    })
}

/// Renders a bundle of manifests, which has no templates.
pub(super) async fn render_manifests(
    json: Arc<[u8]>,
    request: &RenderRequest,
) -> Result<RenderOutput, RenderError> {
    if request
        .values
        .as_object()
        .is_some_and(|values| !values.is_empty())
    {
        return Err(
            "spec.values: requires a chart, but the bundle has plain manifests"
                .to_owned()
                .into(),
        );
    }
    if json.len() as u64 > MAX_OUTPUT_BYTES {
        let limit = MAX_OUTPUT_BYTES >> 20;
        return Err(format!("the bundle's manifests exceed the size limit of {limit} MiB").into());
    }
    let namespace = request.namespace.clone();
    let parse_bundle = move || -> Result<RenderOutput, RenderError> {
        let mut objects = parse_objects(&String::from_utf8_lossy(&json))
            .map_err(|error| format!("invalid bundle: {}", error.message))?;
        normalize_objects(&mut objects, &[], &namespace);
        Ok(RenderOutput {
            objects,
            api_tests: Some(Default::default()),
            ..RenderOutput::default()
        })
    };
    run_blocking(parse_bundle).await?
}
