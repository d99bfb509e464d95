//! The global flags that select the hub and the namespace, and kubeconfig loading.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};

use crate::runtime::client::Client;

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Hub")]
pub(crate) struct ConnectionArgs {
    /// The hub's kubeconfig [default: $KUBECONFIG, then ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// The hub's context in that kubeconfig
    #[arg(
        long,
        global = true,
        visible_alias = "karmada-context",
        value_name = "NAME"
    )]
    pub(crate) context: Option<String>,
    /// The namespace for objects that do not specify one
    #[arg(short, long, global = true)]
    pub(crate) namespace: Option<String>,
}

impl ConnectionArgs {
    /// Builds a hub client whose default namespace is `--namespace`, if set.
    pub(crate) async fn build_client(&self) -> anyhow::Result<Client> {
        let mut config =
            load_kube_config(self.kubeconfig.as_deref(), self.context.as_deref()).await?;
        if let Some(namespace) = &self.namespace {
            config.default_namespace.clone_from(namespace);
        }
        Client::new(config).context("cannot create a client from the hub's kubeconfig")
    }

    /// Returns the flags that select the same server in kubectl or helm. `context_flag` is that
    /// tool's name for the context flag.
    pub(crate) fn to_tool_flags(&self, context_flag: &str) -> Vec<OsString> {
        let kubeconfig = self
            .kubeconfig
            .iter()
            .map(|file| ["--kubeconfig".into(), file.into()]);
        kubeconfig
            .chain(
                self.context
                    .iter()
                    .map(|name| [context_flag.into(), name.into()]),
            )
            .flatten()
            .collect()
    }
}

/// Loads `file`, or else `$KUBECONFIG`, `~/.kube/config` or the in-cluster configuration.
pub(crate) async fn load_kube_config(
    file: Option<&Path>,
    context: Option<&str>,
) -> anyhow::Result<kube::Config> {
    let files = match (
        file,
        std::env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty()),
    ) {
        (Some(file), _) => vec![file.to_owned()],
        (None, Some(paths)) => std::env::split_paths(&paths)
            .filter(|file| file.exists())
            .collect(),
        (None, None) => Vec::from_iter(
            dirs::home_dir()
                .map(|home| home.join(".kube/config"))
                .filter(|file| file.exists()),
        ),
    };
    if files.is_empty() {
        let in_cluster_config = kube::Config::incluster().ok().filter(|_| context.is_none());
        return in_cluster_config
            .context("no kubeconfig: pass --kubeconfig, or set KUBECONFIG to a file that exists");
    }
    let error_context = || {
        format!(
            "cannot load the kubeconfig {}",
            Vec::from_iter(files.iter().map(|file| file.to_string_lossy())).join(", ")
        )
    };
    let mut merged = Kubeconfig::default();
    for file in &files {
        merged = merged
            .merge(read_kubeconfig(file)?)
            .map_err(redact_kubeconfig_error)
            .with_context(error_context)?;
    }
    let options = KubeConfigOptions {
        context: context.map(str::to_owned),
        ..Default::default()
    };
    kube::Config::from_custom_kubeconfig(merged, &options)
        .await
        .map_err(redact_kubeconfig_error)
        .with_context(error_context)
}

pub(crate) fn read_kubeconfig(file: &Path) -> anyhow::Result<Kubeconfig> {
    // The paths in it are resolved against this one, and are copied into members' kubeconfigs.
    Kubeconfig::read_from(std::path::absolute(file).as_deref().unwrap_or(file))
        .map_err(redact_kubeconfig_error)
        .with_context(|| format!("cannot load the kubeconfig {}", file.display()))
}

/// Removes the source snippet from parse errors, since it can contain tokens and keys.
fn redact_kubeconfig_error(error: KubeconfigError) -> anyhow::Error {
    match error {
        KubeconfigError::Parse(error) => anyhow!("{}", error.without_snippet()),
        KubeconfigError::ReadConfig(cause, _) => cause.into(),
        KubeconfigError::CurrentContextNotSet => anyhow!("the kubeconfig has no current-context"),
        KubeconfigError::LoadContext(name) => anyhow!("context {name:?} is not defined"),
        KubeconfigError::LoadClusterOfContext(name) => anyhow!("cluster {name:?} is not defined"),
        // The message already includes the cause, which a source chain would repeat.
        other => anyhow!("{other}"),
    }
}
