//! `pennant doctor`: reads the state of the hub and its members, and prints diagnostics.

pub(crate) mod diagnostics;
mod pod_networks;

use anyhow::{Context, ensure};
use futures::future::join_all;
use jiff::Timestamp;
use serde_json::Value;

use self::diagnostics::{Diagnostic, DiagnosticInput, MemberDiagnosticInput};
use crate::api;
use crate::api::KnownResource;
use crate::api::object::escape_control_chars;
use crate::api::policy_status::FindingSeverity;
use crate::cli::clients::{
    connect_to_member, list_clusters, list_hub_leases, read_member_credential,
};
use crate::cli::connection::ConnectionArgs;
use crate::cli::objects::binding_index::BindingIndex;
use crate::cli::write_stdout;
use crate::controller::hub::find_mutating_policy_kinds;
use crate::preview::json::to_pretty_json;
use crate::propagation::interpreter::inert::{REWRITTEN_KINDS, VALIDATING_POLICY};
use crate::runtime::client::{Client, ListQuery, ignore_not_found};
use crate::runtime::cluster_uid::read_cluster_uid;
use crate::runtime::connect::build_member_client;

const POLICY_KINDS: [KnownResource; 8] = [
    api::PROPAGATION_POLICY,
    api::CLUSTER_PROPAGATION_POLICY,
    api::OVERRIDE_POLICY,
    api::CLUSTER_OVERRIDE_POLICY,
    api::ROLLOUT_POLICY,
    api::CLUSTER_ROLLOUT_POLICY,
    api::CLUSTER_TAINT_POLICY,
    api::INTERPRETER,
];

#[derive(clap::Args)]
pub(crate) struct DoctorArgs {
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "text", value_parser = ["text", "json"])]
    output: String,
}

pub(crate) async fn run_doctor(
    args: DoctorArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let hub = connection_args.build_client().await?;
    let input = read_diagnostic_input(&hub).await?;
    let other_findings = diagnostics::collect_diagnostics(&input, Timestamp::now());
    let reachable_members = input
        .members
        .iter()
        .filter(|member| member.cluster_uid.is_ok());
    let clusters = reachable_members
        .map(|member| &member.cluster_object)
        .collect();
    let mut findings = pod_networks::check_pod_networks(&hub, clusters).await;
    findings.extend(other_findings);
    let error_count = findings
        .iter()
        .filter(|finding| finding.severity == FindingSeverity::Error)
        .count();
    if args.output == "json" {
        write_stdout(to_pretty_json(&findings) + "\n")?;
    } else {
        write_stdout(findings.iter().map(format_diagnostic).collect::<String>())?;
        write_stdout(format!(
            "members: {}, policies: {}, bindings: {}; errors: {error_count}, warnings: {}\n",
            input.members.len(),
            input.policies.len(),
            input.binding_index.bindings.len(),
            findings.len() - error_count
        ))?;
    }
    ensure!(
        error_count == 0,
        "doctor found {error_count} {}",
        if error_count == 1 { "error" } else { "errors" }
    );
    Ok(())
}

fn format_diagnostic(
    Diagnostic {
        severity,
        subject,
        problem,
        remedy,
    }: &Diagnostic,
) -> String {
    format!(
        "{severity}: {}: {}\n  {}\n\n",
        escape_control_chars(subject),
        escape_control_chars(problem),
        escape_control_chars(remedy)
    )
}

async fn read_diagnostic_input(hub: &Client) -> anyhow::Result<DiagnosticInput> {
    let list = async |query: ListQuery| {
        let result =
            ignore_not_found(hub.list_objects(&query).await).map(Option::unwrap_or_default);
        result.with_context(|| format!("cannot list the hub's {}", query.resource.plural))
    };
    let clusters = list_clusters(hub).await?;
    let mut policies = Vec::new();
    for kind in POLICY_KINDS {
        policies.extend(list(ListQuery::new(kind)).await?);
    }
    let accounts_query = ListQuery {
        namespace: "kube-system".into(),
        metadata_only: true,
        ..ListQuery::new(api::SERVICE_ACCOUNT)
    };
    let mutating_policy_kinds = find_mutating_policy_kinds(hub)
        .await
        .context("cannot discover the hub's admission policies")?;
    let mut server_extensions = Vec::new();
    for kind in REWRITTEN_KINDS
        .into_iter()
        .chain([VALIDATING_POLICY])
        .chain(mutating_policy_kinds.into_iter().flatten())
    {
        server_extensions.extend(list(ListQuery::new(kind)).await?);
    }
    Ok(DiagnosticInput {
        members: join_all(
            clusters
                .into_iter()
                .map(|cluster| probe_member(hub, cluster)),
        )
        .await,
        policies,
        rollouts: list(ListQuery::new(api::ROLLOUT)).await?,
        server_extensions,
        stale_api_versions: hub
            .discover_resources()
            .await
            .context("cannot discover the hub's kinds")?
            .stale_api_versions,
        system_accounts: list(accounts_query).await?,
        binding_index: BindingIndex::read_from_hub(hub).await?,
        // Read last: probing an unreachable member can take longer than the Lease duration.
        leases: list_hub_leases(hub).await?,
    })
}

async fn probe_member(hub: &Client, cluster_object: Value) -> MemberDiagnosticInput {
    let mut secret = Value::Null;
    let probe = async {
        if cluster_object["spec"]["syncMode"] == "Pull" {
            let client = connect_to_member(hub, &cluster_object).await?;
            return read_cluster_uid(&client).await.map_err(|error| {
                let address = client.address();
                anyhow::anyhow!(
                    "the request through the hub's gateway at {address} failed: {error}"
                )
            });
        }
        let (cluster, credential) = read_member_credential(hub, &cluster_object).await?;
        secret = credential;
        let client = build_member_client(&cluster, &secret)?;
        anyhow::Ok(read_cluster_uid(&client).await?)
    };
    let cluster_uid = probe.await.map_err(|error| format!("{error:#}"));
    MemberDiagnosticInput {
        cluster_object,
        secret,
        cluster_uid,
    }
}
