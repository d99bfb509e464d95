//! `pennant app`: commands for Applications and ClusterApplications.

mod adopt;
mod apply;
pub(crate) mod bundles;
pub(crate) mod renderer;
pub(crate) mod status;

use std::time::Duration;

use serde_json::{Value, json};

use super::block_on;
use super::connection::ConnectionArgs;
use super::objects::delete;
use crate::api::{self, KnownResource};
use crate::runtime::client::build_object_path;
use crate::runtime::duration::parse_duration;

#[derive(clap::Subcommand)]
pub(crate) enum AppCommand {
    /// Create or update an application from a chart, manifests or a kustomization
    Apply(apply::AppApplyArgs),
    /// List applications, with their chart versions and health
    List(status::AppListArgs),
    /// Show an application's chart version, revision and health on each member
    Status(status::AppStatusArgs),
    /// Delete an application, and its objects from members
    Delete(AppDeleteArgs),
    /// Take over a Helm release on members or on the hub, without recreating its objects
    Adopt(adopt::AppAdoptArgs),
}

impl AppCommand {
    pub(crate) fn run_command(self, connection_args: &ConnectionArgs) -> anyhow::Result<()> {
        match self {
            Self::Apply(args) => block_on(apply::run_app_apply(args, connection_args)),
            Self::List(args) => block_on(status::run_app_list(args, connection_args)),
            Self::Status(args) => block_on(status::run_app_status(args, connection_args)),
            Self::Delete(args) => block_on(run_app_delete(args, connection_args)),
            Self::Adopt(args) => block_on(adopt::run_app_adopt(args, connection_args)),
        }
    }
}

/// The arguments that name one application.
#[derive(clap::Args)]
struct ApplicationArgs {
    /// The application's name, which is also the release name
    name: String,
    /// Use a ClusterApplication, whose target namespace is --namespace
    #[arg(long)]
    cluster_scoped: bool,
}

impl ApplicationArgs {
    fn get_resource(&self) -> KnownResource {
        if self.cluster_scoped {
            api::CLUSTER_APPLICATION
        } else {
            api::APPLICATION
        }
    }

    /// `namespace` is that of the release.
    fn build_key(&self, namespace: &str) -> api::object::ObjectKey {
        let namespace = if self.cluster_scoped { "" } else { namespace };
        self.get_resource().build_key(namespace, &self.name)
    }

    /// `namespace` is that of the release.
    fn build_path(&self, namespace: &str) -> String {
        let key = self.build_key(namespace);
        build_object_path(self.get_resource(), key.namespace(), key.name())
    }

    /// Builds the manifest with `spec`. `namespace` is that of the release.
    fn build_manifest(&self, namespace: &str, spec: Value) -> Value {
        let resource = self.get_resource();
        let mut manifest = json!({
            "apiVersion": resource.api_version,
            "kind": resource.kind,
            "metadata": {"name": self.name},
            "spec": spec,
        });
        if self.cluster_scoped {
            manifest["spec"]["targetNamespace"] = namespace.into();
        } else {
            manifest["metadata"]["namespace"] = namespace.into();
        }
        manifest
    }
}

#[derive(clap::Args)]
pub(crate) struct AppDeleteArgs {
    #[command(flatten)]
    application: ApplicationArgs,
    /// How long to wait for the member objects to be deleted, before deleting a generated policy
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = parse_duration)]
    timeout: Duration,
}

async fn run_app_delete(
    args: AppDeleteArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let hub = connection_args.build_client().await?;
    let resource = args.application.get_resource();
    let key = args.application.build_key(hub.default_namespace());
    let object_name = format!("{}.pennant.dev/{}", resource.plural, key.name());
    let delete_args = delete::DeleteArgs::from_object_name(object_name, args.timeout);
    delete::run_delete(delete_args, connection_args).await?;
    bundles::delete_unused_bundles(&hub, [&key]).await;
    Ok(())
}
