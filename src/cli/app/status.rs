//! `pennant app list` and `pennant app status`.

use std::collections::BTreeMap;

use anyhow::Context;
use serde::Serialize;
use serde_json::Value;

use super::ApplicationArgs;
use crate::api::application::status::ApplicationStatus;
use crate::api::binding::SyncState;
use crate::api::health::ResourceHealth;
use crate::api::object::{ObjectExt, escape_control_chars, format_truncated_list, truncate_text};
use crate::api::{self, decode_field};
use crate::cli::connection::ConnectionArgs;
use crate::cli::{ReportFormat, clients, format_table, write_stdout};
use crate::preview::json::to_pretty_json;
use crate::runtime::client::{self, ListQuery};

/// The message length limit in the list. `app status` does not truncate.
const MAX_MESSAGE_BYTES: usize = 100;

#[derive(clap::Args)]
pub(crate) struct AppListArgs {
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: ReportFormat,
}

#[derive(clap::Args)]
pub(crate) struct AppStatusArgs {
    #[command(flatten)]
    application: ApplicationArgs,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: ReportFormat,
}

/// The status of one application. Its serialized names are the JSON output.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ApplicationReport {
    kind: String,
    /// The release's namespace.
    namespace: String,
    name: String,
    /// A chart's URL, or a bundle's digest.
    source: String,
    /// Whether the status describes the current spec.
    is_current: bool,
    /// Whether the members run different chart versions.
    version_skew: bool,
    /// The members that run each chart version.
    chart_versions: BTreeMap<String, Vec<String>>,
    /// Why the application is not applied and healthy everywhere. Empty if it is.
    message: String,
    warnings: Vec<String>,
    members: Vec<MemberReport>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct MemberReport {
    name: String,
    chart_version: String,
    app_version: String,
    revision: String,
    state: SyncState,
    health: ResourceHealth,
    message: String,
}

impl ApplicationReport {
    pub(crate) fn from_object(object: &Value) -> anyhow::Result<Self> {
        let (status, _) = decode_field::<ApplicationStatus>(object, "status")
            .with_context(|| format!("cannot decode the status of {}", object.to_key()))?;
        let mut members = Vec::new();
        for group in &status.clusters {
            members.extend(group.names.iter().map(|name| MemberReport {
                name: name.clone(),
                chart_version: group.chart_version.clone(),
                app_version: group.app_version.clone(),
                revision: group.revision.clone(),
                state: group.state,
                health: group.health,
                message: group.message.clone(),
            }));
        }
        members.sort_by(|a, b| a.name.cmp(&b.name));
        let mut chart_versions: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for member in members
            .iter()
            .filter(|member| !member.chart_version.is_empty())
        {
            let names = chart_versions
                .entry(member.chart_version.clone())
                .or_default();
            names.push(member.name.clone());
        }
        let is_current = status.observed_generation == object.generation();
        let failed_condition = status
            .conditions
            .iter()
            .find(|condition| !condition.is_true());
        let message = if status.conditions.is_empty() && members.is_empty() {
            "no status: no propagation policy selects the application, or the hub is not running"
        } else if !is_current {
            "the hub has not processed the latest spec"
        } else {
            failed_condition.map_or("", |condition| &condition.message)
        };
        let spec = &object["spec"];
        let get_text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let helm = &spec["source"]["helm"];
        Ok(Self {
            kind: object.kind().to_owned(),
            namespace: spec["targetNamespace"]
                .as_str()
                .unwrap_or(object.namespace())
                .to_owned(),
            name: object.name().to_owned(),
            source: match helm["repository"].as_str() {
                Some(url) => format!("{}/{}", url.trim_end_matches('/'), get_text(&helm["chart"])),
                None => get_text(&spec["source"]["bundle"]["digest"]),
            },
            is_current,
            version_skew: chart_versions.len() > 1,
            chart_versions,
            message: message.to_owned(),
            warnings: status.warnings,
            members,
        })
    }

    fn format_member_count(&self, is_counted: impl Fn(&MemberReport) -> bool) -> String {
        let counted_members = self
            .members
            .iter()
            .filter(|member| self.is_current && is_counted(member));
        format!("{}/{}", counted_members.count(), self.members.len())
    }

    fn to_list_row(&self) -> Vec<String> {
        let format_version = |(version, names): (&String, &Vec<String>)| match self.version_skew {
            true => format!("{version} ({})", names.len()),
            false => version.clone(),
        };
        let versions = format_truncated_list(self.chart_versions.iter().map(format_version), 3);
        vec![
            self.namespace.clone(),
            self.name.clone(),
            self.kind.clone(),
            format_optional_cell(&versions),
            self.format_member_count(|member| member.state.is_applied()),
            self.format_member_count(|member| member.health == ResourceHealth::Healthy),
            truncate_text(&self.message, MAX_MESSAGE_BYTES),
        ]
    }

    fn format_details(&self) -> String {
        let build_row = |member: &MemberReport| {
            vec![
                member.name.clone(),
                format_optional_cell(&member.chart_version),
                format_optional_cell(&member.app_version),
                format_optional_cell(&member.revision),
                member.state.to_string(),
                member.health.to_string(),
                member.message.clone(),
            ]
        };
        let mut lines = vec![format!("{} {}: {}", self.kind, self.name, self.source)];
        if self.version_skew {
            let versions = self.chart_versions.iter().map(|(version, names)| {
                format!("{version} on {}", format_truncated_list(names.iter(), 3))
            });
            lines.push(format!(
                "Version skew: {}",
                versions.collect::<Vec<_>>().join("; ")
            ));
        }
        if !self.message.is_empty() && (!self.is_current || self.members.is_empty()) {
            lines.push(format!("Not ready: {}", self.message));
        }
        lines.extend(
            self.warnings
                .iter()
                .map(|warning| format!("Warning: {warning}")),
        );
        let summary: String = lines
            .iter()
            .map(|line| escape_control_chars(line) + "\n")
            .collect();
        if self.members.is_empty() {
            return summary;
        }
        let header = [
            "MEMBER", "CHART", "APP", "REVISION", "STATE", "HEALTH", "MESSAGE",
        ];
        summary + "\n" + &format_table(&header, self.members.iter().map(build_row))
    }
}

fn format_optional_cell(text: &str) -> String {
    if text.is_empty() { "-" } else { text }.to_owned()
}

pub(super) async fn run_app_list(
    args: AppListArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let hub = connection_args.build_client().await?;
    let namespace = connection_args.namespace.clone().unwrap_or_default();
    let query = ListQuery {
        namespace: namespace.clone(),
        ..ListQuery::new(api::APPLICATION)
    };
    let mut objects = clients::list_hub_objects(&hub, &query).await?;
    match hub
        .list_objects(&ListQuery::new(api::CLUSTER_APPLICATION))
        .await
    {
        // A tenant may lack permission to list cluster-scoped kinds.
        Err(error) if error.is_forbidden() => {}
        result => objects.extend(result.context("cannot list the hub's clusterapplications")?),
    }
    let reports = objects.iter().map(ApplicationReport::from_object);
    let mut reports = reports.collect::<anyhow::Result<Vec<_>>>()?;
    reports.retain(|report| namespace.is_empty() || report.namespace == namespace);
    reports.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
    let header = [
        "NAMESPACE",
        "NAME",
        "KIND",
        "CHART",
        "APPLIED",
        "HEALTHY",
        "MESSAGE",
    ];
    write_stdout(match args.output {
        ReportFormat::Json => to_pretty_json(&reports) + "\n",
        ReportFormat::Table if reports.is_empty() => "No applications found.\n".to_owned(),
        ReportFormat::Table => {
            format_table(&header, reports.iter().map(ApplicationReport::to_list_row))
        }
    })
}

pub(super) async fn run_app_status(
    args: AppStatusArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let hub = connection_args.build_client().await?;
    let key = args.application.build_key(hub.default_namespace());
    let path =
        client::build_object_path(args.application.get_resource(), key.namespace(), key.name());
    let object = hub
        .get_object(path)
        .await
        .with_context(|| format!("cannot read {key}"))?;
    let object = object.with_context(|| {
        format!("{key} does not exist; `pennant app list` lists the applications")
    })?;
    let report = ApplicationReport::from_object(&object)?;
    write_stdout(match args.output {
        ReportFormat::Json => to_pretty_json(&report) + "\n",
        ReportFormat::Table => report.format_details(),
    })
}
