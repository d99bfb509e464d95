//! `pennant migrate`. Every step is idempotent, so repeating the command resumes a migration.

mod karmada;
mod karmada_agent;
mod members;
mod pull_members;
mod target_hub;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::Timestamp;

use self::karmada::{KarmadaControlPlane, TokenState};
use self::members::MigrationMember;
use self::pull_members::{PullMemberAccess, parse_member_kubeconfig};
use self::target_hub::{MigrationPhase, MigrationTarget};
use super::connection::ConnectionArgs;
use super::objects::ensure_no_errors;
use super::{connection, write_stdout};
use crate::api::federation_kinds::describe_unsupported_kind;
use crate::api::object::escape_control_chars;
use crate::preview::diff;
use crate::preview::migration::MigrationPlan;
use crate::runtime::client::Client;
use crate::runtime::duration::parse_duration;
use crate::runtime::progress::Progress;
use crate::runtime::stderr::print_stderr;

const NOTHING_CHANGED: &str = "nothing was changed";
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("karmada").args(["from", "from_context"]).required(true).multiple(true))]
pub(crate) struct MigrateArgs {
    /// The kubeconfig of Karmada's API server [default with --from-context: the hub's]
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// Karmada's context in that kubeconfig
    #[arg(long, value_name = "NAME")]
    from_context: Option<String>,
    /// Perform or resume the migration. Without this flag, only a report is printed
    #[arg(long)]
    take_over: bool,
    /// Migrate even if the report lists differences
    #[arg(long, requires = "take_over")]
    accept_differences: bool,
    /// Revert the migration, returning the members to Karmada
    #[arg(long, conflicts_with = "take_over")]
    give_back: bool,
    /// The kubeconfig of a pull member. Required with --give-back [default: the hub's gateway]
    #[arg(long, value_name = "NAME=FILE", value_parser = parse_member_kubeconfig)]
    member_kubeconfig: Vec<(String, PathBuf)>,
    /// The timeout of each step that waits for the hub
    #[arg(long, default_value = "10m", value_name = "DURATION", value_parser = parse_duration)]
    timeout: Duration,
}

pub(crate) async fn run_migrate(
    args: MigrateArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<ExitCode> {
    let file = args.from.as_ref().or(connection_args.kubeconfig.as_ref());
    let config =
        connection::load_kube_config(file.map(PathBuf::as_path), args.from_context.as_deref())
            .await?;
    let karmada = KarmadaControlPlane::from_client(
        Client::new(config).context("cannot create a client from Karmada's kubeconfig")?,
    )
    .await?;
    let pull_access = PullMemberAccess {
        kubeconfigs: &args.member_kubeconfig,
        // Reverting disconnects the agents, so the gateway cannot be used.
        hub_args: (!args.give_back).then_some(connection_args),
    };
    if !args.take_over && !args.give_back {
        let (.., report) = report_migration(&karmada, &pull_access, None).await?;
        return Ok(
            if report.has_differences || !report.unsupported.is_empty() {
                ExitCode::FAILURE
            } else {
                ExitCode::SUCCESS
            },
        );
    }
    let hub = MigrationTarget::from_client(
        connection_args.build_client().await?,
        &karmada.cluster_uid,
        args.timeout,
    )
    .await?;
    if args.give_back {
        revert_migration(&karmada, &pull_access, &hub).await?
    } else {
        execute_migration(&karmada, &pull_access, &hub, &args).await?
    }
    Ok(ExitCode::SUCCESS)
}

struct MigrationReport {
    unsupported: Vec<String>,
    has_differences: bool,
}

/// Reads Karmada and its members, and prints the unsupported objects and the predicted changes.
async fn report_migration(
    karmada: &KarmadaControlPlane,
    pull_access: &PullMemberAccess<'_>,
    hub_id: Option<&str>,
) -> anyhow::Result<(MigrationPlan, Vec<MigrationMember>, MigrationReport)> {
    let migration = MigrationPlan::new(karmada.export_objects().await?, Timestamp::now());
    let (members, mut unsupported) =
        members::connect_to_members(karmada, pull_access, &migration).await;
    unsupported.splice(0..0, migration.unsupported.iter().cloned());
    let changes = members::diff_member_objects(&members, &migration, hub_id).await?;
    let unmigrated_keys = karmada.list_unsupported_objects().await?;

    let mut text: String = unsupported
        .iter()
        .map(|line| escape_control_chars(&format!("unsupported: {line}")) + "\n")
        .collect();
    text.extend(unmigrated_keys.iter().map(|key| {
        let cause = describe_unsupported_kind(key.group_kind());
        let cause = cause
            .as_deref()
            .unwrap_or("the hub does not serve this kind");
        escape_control_chars(&format!("not migrated: {key}: {cause}")) + "\n"
    }));
    text += if text.is_empty() { "" } else { "\n" };
    text += &diff::format_diff_text(&changes);
    let object_count: usize = members
        .iter()
        .map(|member| member.get_objects(&migration).len())
        .sum();
    let changed_count: usize = changes
        .changes
        .iter()
        .map(|change| change.clusters.len())
        .sum();
    write_stdout(
        text + &format!(
            "{changed_count} of {object_count} objects on {} members would differ.\n",
            members.len()
        ),
    )?;
    Ok((
        migration,
        members,
        MigrationReport {
            unsupported,
            has_differences: changed_count > 0 || !unmigrated_keys.is_empty(),
        },
    ))
}

async fn execute_migration(
    karmada: &KarmadaControlPlane,
    pull_access: &PullMemberAccess<'_>,
    hub: &MigrationTarget,
    args: &MigrateArgs,
) -> anyhow::Result<()> {
    let phase = hub.read_phase().await?;
    if phase == MigrationPhase::Complete {
        return write_stdout("The migration from this Karmada is already complete.\n");
    }
    karmada.check_controller_stopped().await?;
    let (migration, members, report) =
        report_migration(karmada, pull_access, Some(&hub.hub_id)).await?;
    ensure_no_errors(&report.unsupported, NOTHING_CHANGED)?;
    for member in members.iter().filter(|member| member.secret.is_none()) {
        karmada.check_agent_stopped(&member.name).await?;
        hub.check_pull_registration(member).await?;
    }
    if phase == MigrationPhase::NotStarted {
        ensure!(
            !report.has_differences || args.accept_differences,
            "the report lists differences; pass --accept-differences to allow them; \
             {NOTHING_CHANGED}"
        );
        ensure_no_errors(
            &hub.find_conflicts(&migration, &members).await?,
            NOTHING_CHANGED,
        )?;
        hub.write_phase(MigrationPhase::InProgress).await?;
    }
    let steps = async {
        let _progress = Progress::start_spinner("Migrating");
        print_stderr!("Disabling Karmada's member tokens.");
        for secret in members.iter().flat_map(|member| &member.secret) {
            karmada
                .set_token_state(secret, TokenState::Disabled)
                .await?;
        }
        members::set_agent_states(&members, TokenState::Disabled).await;
        print_stderr!("Transferring ownership of the member objects to the hub.");
        members::adopt_member_objects(&members, &migration, &hub.hub_id).await?;
        print_stderr!("Storing {} objects on the hub.", migration.objects.len());
        hub.store_objects(&migration, &members).await?;
        let errors = hub.wait_for_sync().await?;
        hub.write_phase(MigrationPhase::Complete)
            .await
            .map(|()| errors)
    };
    let errors = steps.await.context(
        "the migration is incomplete; repeat the command to resume, or revert with --give-back",
    )?;
    for error in &errors {
        print_stderr!("warning: {error}");
    }
    write_stdout(format!("Migrated {} members to the hub.\n", members.len()))
}

/// Disconnects the hub before enabling Karmada's tokens, so that a member never has two writers.
async fn revert_migration(
    karmada: &KarmadaControlPlane,
    pull_access: &PullMemberAccess<'_>,
    hub: &MigrationTarget,
) -> anyhow::Result<()> {
    ensure!(
        hub.read_phase().await? != MigrationPhase::NotStarted,
        "the hub has no migration from this Karmada to revert"
    );
    let migration = MigrationPlan::new(karmada.export_objects().await?, Timestamp::now());
    let (members, connection_errors) =
        members::connect_to_members(karmada, pull_access, &migration).await;
    ensure_no_errors(&connection_errors, NOTHING_CHANGED)?;
    hub.write_phase(MigrationPhase::InProgress).await?;
    print_stderr!("Waiting for the hub to disconnect from the members.");
    hub.unjoin_members(&members).await?;
    members::restore_karmada_ownership(&members, &migration, &hub.hub_id).await?;
    for secret in members.iter().flat_map(|member| &member.secret) {
        karmada.set_token_state(secret, TokenState::Enabled).await?;
    }
    members::set_agent_states(&members, TokenState::Enabled).await;
    hub.write_phase(MigrationPhase::NotStarted).await?;
    write_stdout(format!(
        "Returned {} members to Karmada. Start its controllers.\n",
        members.len()
    ))
}
