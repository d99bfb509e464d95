//! `pennant up` and `pennant down`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;

use super::agent_objects::{delete_agent_objects, read_agent_credential};
use super::join::{RegistrationArgs, join_member};
use super::register::{AgentOptions, PullRegistration};
use super::summary;
use super::token::{create_token, read_gateway_endpoint};
use crate::api::labels::{CLUSTER_NAMESPACE, SYSTEM_NAMESPACE};
use crate::api::object::{ObjectExt, escape_control_chars};
use crate::cli::clients::{SIMULATED_LABEL, list_clusters};
use crate::cli::connection::ConnectionArgs;
use crate::cli::input::ManifestArgs;
use crate::cli::objects::apply;
use crate::cli::{examples, format_table, write_stdout};
use crate::propagation::interpreter::inert;
use crate::runtime::client::{self, Client, ListQuery};
use crate::runtime::progress::Progress;
use crate::runtime::stderr::print_stderr;
use crate::sandbox::executables::{Executable, locate_executable};
use crate::sandbox::fleet::{LocalFleet, MAX_MEMBERS, RunningCluster, get_region};

const DEFAULT_MEMBER_COUNT: u8 = 3;
const TOKEN_TTL: Duration = Duration::from_mins(10);

#[derive(clap::Args)]
pub(crate) struct UpArgs {
    /// The number of members [default: unchanged, or 3]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_MEMBERS)))]
    members: Option<u8>,
    /// How many of the last members are in pull mode [default: unchanged, or 0]
    #[arg(long, value_name = "K")]
    pull_members: Option<u8>,
    #[command(flatten)]
    input: ManifestArgs,
    /// Built-in examples to apply, such as quickstart or tour; `pennant examples` lists them
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    example: Vec<String>,
    #[command(flatten)]
    directory: DirectoryArgs,
}

#[derive(clap::Args)]
pub(crate) struct DownArgs {
    /// Also delete the fleet's data and credentials
    #[arg(long)]
    purge: bool,
    #[command(flatten)]
    directory: DirectoryArgs,
}

#[derive(clap::Args)]
struct DirectoryArgs {
    /// The fleet's state directory [default: pennant/fleet in the user's data directory]
    #[arg(long, env = "PENNANT_FLEET_DIR", value_name = "DIR")]
    dir: Option<PathBuf>,
}

impl DirectoryArgs {
    fn into_path(self) -> anyhow::Result<PathBuf> {
        Ok(self
            .dir
            .map_or_else(LocalFleet::get_default_directory, Ok)?)
    }
}

pub(crate) async fn run_up(args: UpArgs, connection_args: &ConnectionArgs) -> anyhow::Result<()> {
    anyhow::ensure!(
        connection_args.kubeconfig.is_none() && connection_args.context.is_none(),
        "`up` starts a local hub and accepts no --kubeconfig or --context; use `pennant apply` \
         for an existing hub"
    );
    let mut documents = args.input.load_documents()?;
    for name in &args.example {
        let mut example = examples::load_example(name)?;
        // Examples can share a dependency.
        example.retain(|new| documents.iter().all(|known| known.object != new.object));
        documents.extend(example);
    }
    let namespace = connection_args.namespace.as_deref().unwrap_or("default");
    apply::validate_documents(&documents, namespace)?;
    for executable in [
        Executable::Etcd,
        Executable::ApiServer,
        Executable::ControllerManager,
        Executable::Helm,
    ] {
        locate_executable(executable)?;
    }
    let directory = args.directory.into_path()?;
    let fleet = LocalFleet::open_directory(&directory)?;
    let existing_count = fleet.count_members();
    let member_count = args
        .members
        .unwrap_or(if existing_count == 0 {
            DEFAULT_MEMBER_COUNT
        } else {
            0
        })
        .max(existing_count);
    if let Some(pull_count) = args.pull_members {
        anyhow::ensure!(
            pull_count <= member_count,
            "--pull-members is {pull_count}, but the fleet has {member_count} members"
        );
    }
    if args
        .members
        .is_some_and(|requested| requested < existing_count)
    {
        print_stderr!(
            "The fleet keeps its {existing_count} existing members. To reduce the count, run \
             `pennant down --purge` first."
        );
    }
    print_stderr!(
        "Starting a hub and {member_count} members in {}",
        directory.display()
    );

    let start_and_apply = async {
        let progress = Progress::start_spinner("Starting the API servers and joining the members");
        let (hub, members) = fleet
            .start_clusters(member_count, has_stale_api_service)
            .await?;
        connect_local_members(&hub.client, &members, args.pull_members).await?;
        drop(progress);
        let report = |line: &str| print_stderr!("{line}");
        let applied = apply::apply_documents(
            &hub.client,
            namespace,
            documents,
            &apply::ApplyFlags::default(),
            report,
        )
        .await?;
        let (table, outcome) =
            summary::summarize_propagation(&hub.client, &members, &applied).await?;
        write_stdout(table + &format_usage_instructions(&hub, &members))?;
        outcome
    };
    start_and_apply.await.inspect_err(|_| {
        print_stderr!("The started processes keep running; `pennant down` stops them.")
    })
}

/// Returns whether the hub's discovery still lists a disabled APIService, which requires a restart.
async fn has_stale_api_service(client: &Client) -> Result<bool, client::Error> {
    let stale_versions = client.discover_resources().await?.stale_api_versions;
    let api_services = client
        .list_objects(&ListQuery::new(inert::API_SERVICE))
        .await?;
    Ok(api_services
        .iter()
        .any(|api_service| inert::is_stale_api_service(api_service, &stale_versions)))
}

/// Registers each member whose mode or address has changed. Without `pull_count`, members keep their
/// mode, and new ones are in push mode.
async fn connect_local_members(
    hub: &Client,
    members: &[RunningCluster],
    pull_count: Option<u8>,
) -> anyhow::Result<()> {
    let registered = list_clusters(hub).await?;
    for (index, member) in members.iter().enumerate() {
        let name = &member.cluster.name;
        let existing = registered.iter().find(|cluster| cluster.name() == name);
        let was_pull = existing.is_some_and(|existing| existing["spec"]["syncMode"] == "Pull");
        let is_pull = pull_count.map_or(was_pull, |count| {
            index + usize::from(count) >= members.len()
        });
        let region = existing.is_none().then(|| get_region(index).to_owned());
        let labels = region
            .iter()
            .map(|region| ("region", region.as_str()))
            .chain([(SIMULATED_LABEL, "true")]);
        let registration = RegistrationArgs {
            name: name.clone(),
            cluster_namespace: if is_pull {
                SYSTEM_NAMESPACE
            } else {
                CLUSTER_NAMESPACE
            }
            .to_owned(),
            labels: labels
                .map(|(key, value)| (key.to_owned(), value.to_owned()))
                .collect(),
            cluster_region: region,
            ..RegistrationArgs::default()
        };
        let existing = existing.filter(|existing| existing.get_label(SIMULATED_LABEL).is_some());
        if is_pull {
            (register_local_member(hub, member, registration, was_pull && existing.is_some())
                .await)
                .with_context(|| format!("cannot register member {name}"))?;
            continue;
        }
        let config = member.cluster.load_config().await?;
        let endpoint = config.cluster_url.to_string();
        if existing.is_none_or(|existing| {
            existing["spec"]["apiEndpoint"] != endpoint.trim_end_matches('/')
        }) {
            join_member(hub, config, &registration)
                .await
                .with_context(|| format!("cannot join member {name}"))?;
        }
        if member.stop_agent()? || was_pull {
            delete_agent_objects(&member.client, SYSTEM_NAMESPACE).await?;
        }
    }
    Ok(())
}

/// Also starts the member's agent. `is_registered` is whether the hub has a Cluster in pull mode.
async fn register_local_member(
    hub: &Client,
    member: &RunningCluster,
    cluster: RegistrationArgs,
    is_registered: bool,
) -> anyhow::Result<()> {
    let gateway = (read_gateway_endpoint(hub).await)
        .context("run `pennant down`, and then `pennant up` again")?;
    let credential = read_agent_credential(&member.client, SYSTEM_NAMESPACE).await?;
    if !is_registered || credential.is_none_or(|credential| credential.gateway != gateway) {
        member.stop_agent()?;
        let registration = PullRegistration {
            gateway,
            token: create_token(hub, TOKEN_TTL, &cluster.name, String::new()).await?,
            cluster,
            push_namespace: CLUSTER_NAMESPACE.to_owned(),
            options: AgentOptions::default(),
        };
        registration.register_member(&member.client).await?;
    }
    Ok(member.start_agent()?)
}

fn format_usage_instructions(hub: &RunningCluster, members: &[RunningCluster]) -> String {
    let build_row = |cluster: &RunningCluster| {
        vec![
            cluster.cluster.name.clone(),
            cluster.cluster.get_kubeconfig_path().display().to_string(),
        ]
    };
    let kubeconfigs = format_table(
        &["CLUSTER", "KUBECONFIG"],
        std::iter::once(hub).chain(members).map(build_row),
    );
    let quoted_path =
        escape_control_chars(&hub.cluster.get_kubeconfig_path().display().to_string())
            .replace('\'', r"'\''");
    // After `cargo run` there is no `pennant` on PATH.
    let executable = escape_control_chars(
        &std::env::args_os()
            .next()
            .unwrap_or_default()
            .to_string_lossy(),
    );
    format!(
        "{kubeconfigs}\nThese are real API servers with one simulated node per member: pods \
         become ready, but no containers run.\n\n  export KUBECONFIG='{quoted_path}'\n  \
         {executable} get deployments -A --operation-scope all\n  {executable} down\n\nTo see the fleet in a browser:\n\n  \
         {executable} ui\n"
    )
}

pub(crate) fn run_down(args: DownArgs) -> anyhow::Result<()> {
    let directory = args.directory.into_path()?;
    let display_path = escape_control_chars(&directory.display().to_string());
    if !LocalFleet::is_fleet_directory(&directory) {
        return write_stdout(format!("no local fleet in {display_path}\n"));
    }
    let fleet = LocalFleet::open_directory(&directory)?;
    let stopped_count = fleet.stop_processes()?;
    if args.purge {
        fleet.delete_cluster_data()?;
        return write_stdout(format!(
            "stopped {stopped_count} processes and deleted the data in {display_path}\n"
        ));
    }
    write_stdout(format!(
        "stopped {stopped_count} processes; the data remains in {display_path} until `pennant \
         down --purge`\n"
    ))
}
