//! Commands that are forwarded to kubectl, with the kubeconfig of the hub or of a member.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{ExitCode, Stdio};

use anyhow::{Context, bail, ensure};
use futures::future::join_all;
use rustix::io::{FdFlags, fcntl_setfd};
use serde_json::Value;

use super::clients::{MemberRoute, check_runs_containers, find_member_route, select_clusters};
use super::connection::ConnectionArgs;
use super::objects::ensure_no_errors;
use super::{block_on, format_table, write_stdout};
use crate::api::object::ObjectExt;
use crate::runtime::client::Client;
use crate::runtime::stderr::print_stderr;
use crate::sandbox::executables::{Executable, locate_user_executable};

#[derive(clap::Subcommand)]
pub(crate) enum KubectlCommand {
    /// Show an object in detail, on the hub or with -C on a member
    Describe(PassthroughArgs),
    /// Print the logs of a container on the member selected by -C
    Logs(PassthroughArgs),
    /// Run a command in a container on the member selected by -C
    Exec(PassthroughArgs),
    /// Attach to a container on the member selected by -C
    Attach(PassthroughArgs),
    /// Show the CPU and memory usage of pods or nodes, on all members or those selected by -C
    Top(PassthroughArgs),
    /// Create an object on the hub
    Create(PassthroughArgs),
    /// Edit an object on the hub
    Edit(PassthroughArgs),
    /// Patch an object on the hub
    Patch(PassthroughArgs),
    /// Change the labels of an object on the hub
    Label(PassthroughArgs),
    /// Change the annotations of an object on the hub
    Annotate(PassthroughArgs),
    /// List the kinds of the hub, or with -C of a member
    ApiResources(PassthroughArgs),
    /// List the API versions of the hub, or with -C of a member
    ApiVersions(PassthroughArgs),
}

#[derive(clap::Args)]
pub(crate) struct PassthroughArgs {
    /// Arguments of the kubectl command with the same name, and -C/--cluster NAME to select a
    /// member
    #[arg(
        value_name = "ARGUMENT",
        trailing_var_arg = true,
        allow_hyphen_values = true
    )]
    arguments: Vec<String>,
}

/// The clusters that a command can run on.
#[derive(Clone, Copy, PartialEq)]
enum OperationScope {
    Hub,
    HubOrMember,
    Member,
    Members,
}

impl KubectlCommand {
    pub(crate) fn run_command(self, connection_args: &ConnectionArgs) -> anyhow::Result<ExitCode> {
        let (verb, scope, PassthroughArgs { arguments }) = match self {
            Self::Describe(args) => ("describe", OperationScope::HubOrMember, args),
            Self::Logs(args) => ("logs", OperationScope::Member, args),
            Self::Exec(args) => ("exec", OperationScope::Member, args),
            Self::Attach(args) => ("attach", OperationScope::Member, args),
            Self::Top(args) => ("top", OperationScope::Members, args),
            Self::Create(args) => ("create", OperationScope::Hub, args),
            Self::Edit(args) => ("edit", OperationScope::Hub, args),
            Self::Patch(args) => ("patch", OperationScope::Hub, args),
            Self::Label(args) => ("label", OperationScope::Hub, args),
            Self::Annotate(args) => ("annotate", OperationScope::Hub, args),
            Self::ApiResources(args) => ("api-resources", OperationScope::HubOrMember, args),
            Self::ApiVersions(args) => ("api-versions", OperationScope::HubOrMember, args),
        };
        let invocation =
            KubectlInvocation::parse_arguments(verb, arguments, connection_args.clone())?;
        if invocation.has_help_flag() {
            return Err(invocation.build_command(Vec::new())?.exec()).context("cannot run kubectl");
        }
        block_on(invocation.run_kubectl(scope)).map(|()| ExitCode::SUCCESS)
    }
}

/// A command line, split into Pennant's flags and the arguments for kubectl.
struct KubectlInvocation {
    verb: &'static str,
    connection: ConnectionArgs,
    clusters: Vec<String>,
    scope: Option<String>,
    kubectl_arguments: Vec<String>,
}

impl KubectlInvocation {
    fn parse_arguments(
        verb: &'static str,
        arguments: Vec<String>,
        connection_args: ConnectionArgs,
    ) -> anyhow::Result<Self> {
        let mut invocation = Self {
            verb,
            connection: connection_args,
            clusters: Vec::new(),
            scope: None,
            kubectl_arguments: Vec::new(),
        };
        let mut arguments = arguments.into_iter();
        while let Some(argument) = arguments.next() {
            let (flag, inline_value) = match argument.split_at_checked(2) {
                Some(("-C" | "-s" | "-n", "")) => (argument.as_str(), None),
                Some((short @ ("-C" | "-s" | "-n"), value)) => {
                    (short, Some(value.trim_start_matches('=')))
                }
                _ => argument
                    .split_once('=')
                    .map_or((argument.as_str(), None), |(flag, value)| {
                        (flag, Some(value))
                    }),
            };
            let mut value = || {
                inline_value
                    .map(str::to_owned)
                    .or_else(|| arguments.next())
                    .with_context(|| format!("{flag} requires a value"))
            };
            match flag {
                "-C" | "--cluster" | "--clusters" => invocation
                    .clusters
                    .extend(value()?.split(',').map(str::to_owned)),
                "-s" | "--operation-scope" => invocation.scope = Some(value()?),
                // The gateway lists the members to a tenant of this namespace.
                "-n" | "--namespace" => invocation.connection.namespace = Some(value()?),
                "--kubeconfig" => invocation.connection.kubeconfig = Some(value()?.into()),
                "--context" | "--karmada-context" => invocation.connection.context = Some(value()?),
                "--" => invocation
                    .kubectl_arguments
                    .extend(std::iter::once(argument.clone()).chain(&mut arguments)),
                _ => invocation.kubectl_arguments.push(argument.clone()),
            }
        }
        Ok(invocation)
    }

    fn has_help_flag(&self) -> bool {
        self.kubectl_arguments
            .iter()
            .take_while(|argument| *argument != "--")
            .any(|argument| argument == "--help" || argument == "-h")
    }

    async fn run_kubectl(self, supported_scope: OperationScope) -> anyhow::Result<()> {
        let verb = self.verb;
        let cluster_count = self.clusters.len();
        let is_on_hub = match self.scope.as_deref() {
            None => {
                cluster_count == 0
                    && matches!(
                        supported_scope,
                        OperationScope::Hub | OperationScope::HubOrMember
                    )
            }
            Some("hub" | "karmada") => true,
            Some("members") => false,
            Some(other) => bail!("invalid --operation-scope {other:?}: expected hub or members"),
        };
        if is_on_hub {
            ensure!(
                cluster_count == 0,
                "--cluster cannot be combined with --operation-scope hub"
            );
            ensure!(
                matches!(
                    supported_scope,
                    OperationScope::Hub | OperationScope::HubOrMember
                ),
                "no pods run on the hub: select a member with -C"
            );
            return Err(self
                .build_command(self.connection.to_tool_flags("--context"))?
                .exec())
            .context("cannot run kubectl");
        }
        ensure!(
            supported_scope != OperationScope::Hub,
            "{verb} is supported only on the hub, which reverts changes to member objects; use an \
             override policy to change one member"
        );
        ensure!(
            supported_scope == OperationScope::Members || cluster_count == 1,
            "{verb} requires exactly one member: select it with -C"
        );
        let hub = self.connection.build_client().await?;
        let clusters = select_clusters(&hub, &self.clusters).await?;
        if supported_scope == OperationScope::Members {
            return self.run_on_members(&hub, &clusters).await;
        }
        if supported_scope == OperationScope::Member {
            check_runs_containers(&clusters[0])?;
        }
        let (mut kubectl, _kubeconfig) = self.build_member_command(&hub, &clusters[0]).await?;
        Err(kubectl.exec()).context("cannot run kubectl")
    }

    fn build_command(&self, flags: Vec<OsString>) -> anyhow::Result<std::process::Command> {
        let mut kubectl = std::process::Command::new(locate_user_executable(Executable::Kubectl)?);
        kubectl.args(flags).args(
            self.connection
                .namespace
                .iter()
                .map(|name| format!("--namespace={name}")),
        );
        kubectl.arg(self.verb).args(&self.kubectl_arguments);
        Ok(kubectl)
    }

    /// Builds a kubectl command for `cluster`. The kubeconfig is an unlinked file passed by
    /// descriptor, so the token appears in no argument and does not persist on disk.
    async fn build_member_command(
        &self,
        hub: &Client,
        cluster: &Value,
    ) -> anyhow::Result<(std::process::Command, File)> {
        let kubeconfig = match find_member_route(hub, cluster).await? {
            MemberRoute::Direct(cluster, secret) => {
                crate::runtime::connect::build_member_kubeconfig(
                    &cluster,
                    &secret,
                    hub.default_namespace(),
                )?
            }
            MemberRoute::Gateway(gateway) => gateway.build_member_kubeconfig(cluster.name())?,
        };
        let mut file = tempfile::tempfile()?;
        file.write_all(kubeconfig.to_string().as_bytes())?;
        std::io::Seek::rewind(&mut file)?;
        fcntl_setfd(&file, FdFlags::empty())?;
        Ok((
            self.build_command(vec![
                format!("--kubeconfig=/dev/fd/{}", file.as_raw_fd()).into(),
            ])?,
            file,
        ))
    }

    /// Runs kubectl on each of `clusters`, and merges their tables.
    async fn run_on_members(&self, hub: &Client, clusters: &[Value]) -> anyhow::Result<()> {
        let run_on_cluster = async |cluster| {
            let (kubectl, _kubeconfig) = self.build_member_command(hub, cluster).await?;
            let mut kubectl = tokio::process::Command::from(kubectl);
            let output = kubectl
                .arg("--request-timeout=10s")
                .stdin(Stdio::null())
                .output()
                .await?;
            let stderr = String::from_utf8_lossy(&output.stderr);
            ensure!(
                output.status.success(),
                "{}",
                stderr.lines().last().unwrap_or("kubectl failed")
            );
            Ok(String::from_utf8_lossy(&output.stdout).into_owned())
        };
        let mut header = Vec::new();
        let mut rows = Vec::new();
        let mut errors = Vec::new();
        for (cluster, result) in clusters
            .iter()
            .zip(join_all(clusters.iter().map(run_on_cluster)).await)
        {
            let text = result.unwrap_or_else(|error| {
                errors.push(format!("{}: {error:#}", cluster.name()));
                String::new()
            });
            for line in text.lines() {
                let build_row = |first: &str| {
                    std::iter::once(first)
                        .chain(line.split_whitespace())
                        .map(str::to_owned)
                        .collect()
                };
                // Only the header starts with an uppercase letter; object names are lowercase.
                if line.starts_with(|first: char| first.is_ascii_uppercase()) {
                    header = build_row("CLUSTER");
                } else {
                    rows.push(build_row(cluster.name()));
                }
            }
        }
        if rows.is_empty() && errors.is_empty() {
            print_stderr!("No resources found in {}.", hub.default_namespace());
        } else if !rows.is_empty() {
            write_stdout(
                format_table(&Vec::from_iter(header.iter().map(String::as_str)), rows)
                    .trim_start_matches('\n'),
            )?;
        }
        ensure_no_errors(
            &errors,
            "the output is incomplete: at least one cluster could not be queried",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn invocation_extracts_pennant_flags_before_double_dash() {
        let arguments = "-it web -n shop -Ceu --karmada-context=hub -c main --clusters us,ap -s=members \
                         -- ls -C --context x";
        let invocation = KubectlInvocation::parse_arguments(
            "exec",
            arguments.split(' ').map(str::to_owned).collect(),
            ConnectionArgs::default(),
        )
        .unwrap();
        assert_eq!(
            invocation.kubectl_arguments.join(" "),
            "-it web -c main -- ls -C --context x"
        );
        assert_eq!(invocation.connection.namespace.as_deref(), Some("shop"));
        assert_eq!(invocation.clusters, ["eu", "us", "ap"]);
        assert_eq!(
            (
                invocation.connection.context.as_deref(),
                invocation.scope.as_deref()
            ),
            (Some("hub"), Some("members"))
        );
        let error = KubectlInvocation::parse_arguments(
            "logs",
            vec!["-C".into()],
            ConnectionArgs::default(),
        )
        .err()
        .unwrap();
        assert_eq!(error.to_string(), "-C requires a value");
    }
}
