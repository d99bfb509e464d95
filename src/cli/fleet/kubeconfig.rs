//! `pennant kubeconfig`.

use crate::cli::clients::gateway::GatewayConnection;
use crate::cli::clients::select_clusters;
use crate::cli::connection::ConnectionArgs;
use crate::cli::write_stdout;
use crate::manifest::to_yaml;

#[derive(clap::Args)]
pub(crate) struct KubeconfigArgs {
    /// The member
    #[arg(short = 'C', long, value_name = "NAME")]
    cluster: String,
}

pub(crate) async fn run_kubeconfig(
    KubeconfigArgs { cluster }: KubeconfigArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let hub = connection_args.build_client().await?;
    select_clusters(&hub, std::slice::from_ref(&cluster)).await?;
    let gateway = GatewayConnection::discover_endpoint(&hub).await?;
    write_stdout(to_yaml(&gateway.build_member_kubeconfig(&cluster)?))
}
