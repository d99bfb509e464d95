//! `pennant init` and `deinit`. Both run helm with the embedded chart, the only install mechanism.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use include_dir::{Dir, include_dir};
use serde_json::{Value, json};

use super::connection::ConnectionArgs;
use super::{connection, write_stdout};
use crate::api::object::{ObjectExt, as_items, escape_control_chars};
use crate::api::secret::decode_secret_text;
use crate::api::{self, KnownResource};
use crate::manifest::{parse_yaml, to_yaml};
use crate::runtime::client::{
    ApiRequest, Client, ServedResource, build_object_path, ignore_not_found,
};
use crate::runtime::duration::parse_duration;
use crate::runtime::progress::Progress;
use crate::runtime::stderr::print_stderr;
use crate::sandbox::executables::{Executable, locate_user_executable};

static CHART_DIRECTORY: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/deploy/chart");
const RELEASE_NAME: &str = "pennant";
/// The Secret that stores the file passed as `--hub-kubeconfig`.
const EXTERNAL_KUBECONFIG_SECRET: &str = "pennant-kubeconfig";
const INVALID_KUBECONFIG_MESSAGE: &str = "Secret pennant-admin contains no valid kubeconfig";
/// Set by the chart on an API server that is not yet at the version in the values.
const TARGET_IMAGE_ANNOTATION: &str = "pennant.dev/target-image";
const PORT_FORWARD_URL: &str = "https://127.0.0.1:6443";

#[derive(clap::Args)]
pub(crate) struct InitArgs {
    /// The controller image, built from deploy/Dockerfile [default: unchanged]
    #[arg(long, value_name = "IMAGE")]
    image: Option<String>,
    /// Use the API server in this kubeconfig instead of installing one
    #[arg(long, value_name = "FILE")]
    hub_kubeconfig: Option<PathBuf>,
    /// The output file for the new hub's administrator kubeconfig
    #[arg(
        long,
        value_name = "FILE",
        default_value = "hub.kubeconfig",
        conflicts_with = "hub_kubeconfig"
    )]
    write_kubeconfig: PathBuf,
    /// The URL of the new API server, as written to that kubeconfig
    #[arg(long, value_name = "URL", default_value = PORT_FORWARD_URL, conflicts_with = "hub_kubeconfig")]
    address: http::Uri,
    /// A Helm values file for the chart
    #[arg(long, value_name = "FILE")]
    values: Vec<PathBuf>,
    /// A chart value, in the syntax of `helm --set`
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// The timeout for the pods to become ready
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = parse_duration)]
    timeout: Duration,
    /// Do not wait for the pods to become ready
    #[arg(long, conflicts_with = "timeout")]
    no_wait: bool,
}

#[derive(clap::Args)]
pub(crate) struct DeinitArgs {
    /// Also delete the hub's data, snapshots and keys. Workloads on members keep running
    #[arg(long)]
    purge: bool,
}

/// The cluster that hosts the hub's pods.
struct HostCluster<'a> {
    connection: &'a ConnectionArgs,
    client: Client,
    namespace: &'a str,
}

impl<'a> HostCluster<'a> {
    async fn new(connection_args: &'a ConnectionArgs) -> anyhow::Result<Self> {
        let client = connection_args.build_client().await?;
        client
            .send_request(ApiRequest::get("/version"))
            .await
            .context("cannot connect to the host cluster")?;
        Ok(Self {
            connection: connection_args,
            client,
            namespace: connection_args.namespace.as_deref().unwrap_or(RELEASE_NAME),
        })
    }

    fn build_helm_command(&self, subcommand: &str) -> anyhow::Result<Command> {
        let mut helm = Command::new(locate_user_executable(Executable::Helm)?);
        helm.args([subcommand, RELEASE_NAME, "--namespace", self.namespace])
            .args(self.connection.to_tool_flags("--kube-context"));
        // These variables would make helm use a different cluster than `self.client`.
        helm.env_remove("HELM_KUBECONTEXT")
            .env_remove("HELM_KUBEAPISERVER")
            // For `--values -`.
            .stdin(Stdio::inherit())
            .stdout(Stdio::null());
        Ok(helm)
    }

    async fn get_object(&self, kind: KnownResource, name: &str) -> anyhow::Result<Option<Value>> {
        let object = self
            .client
            .get_object(build_object_path(kind, self.namespace, name))
            .await;
        object.with_context(|| format!("cannot read {}", kind.build_key(self.namespace, name)))
    }

    async fn delete_object(&self, kind: KnownResource, name: &str) -> anyhow::Result<()> {
        let deleted = ignore_not_found(
            self.client
                .send_request(ApiRequest::delete(
                    build_object_path(kind, self.namespace, name),
                    None,
                ))
                .await,
        );
        deleted
            .map(drop)
            .with_context(|| format!("cannot delete {}", kind.build_key(self.namespace, name)))
    }

    async fn store_kubeconfig(&self, kubeconfig: &str) -> anyhow::Result<()> {
        if self
            .get_object(api::NAMESPACE, self.namespace)
            .await?
            .is_none()
        {
            let namespace = json!({
                "apiVersion": "v1",
                "kind": "Namespace",
                "metadata": {"name": self.namespace},
            });
            self.client
                .send_request(ApiRequest::create(
                    ServedResource::from(api::NAMESPACE).build_collection_path(""),
                    &namespace,
                ))
                .await?;
        }
        let data = json!({"kubeconfig": BASE64_STANDARD.encode(kubeconfig)});
        let secret = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": EXTERNAL_KUBECONFIG_SECRET},
            "data": data,
        });
        self.client
            .send_request(
                ApiRequest::apply(
                    build_object_path(api::SECRET, self.namespace, EXTERNAL_KUBECONFIG_SECRET),
                    secret.to_string(),
                )
                .with_force(),
            )
            .await?;
        Ok(())
    }
}

fn run_helm(helm: &mut Command) -> anyhow::Result<()> {
    let _progress = Progress::start_spinner("Waiting for helm");
    let Output { status, stderr, .. } = helm.output().context("cannot execute helm")?;
    for line in String::from_utf8_lossy(&stderr).lines() {
        print_stderr!("{line}");
    }
    ensure!(
        status.success(),
        "helm failed ({status}); see its output above"
    );
    Ok(())
}

pub(crate) async fn run_init(
    args: InitArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    ensure!(
        args.address.scheme_str() == Some("https"),
        "--address must be an https URL"
    );
    let host = HostCluster::new(connection_args).await?;
    let temp_directory = tempfile::tempdir()?;
    let mut values = json!({});
    if let Some(image) = &args.image {
        values["image"] = image.as_str().into();
    }
    if let Some(file) = &args.hub_kubeconfig {
        let kubeconfig = minify_kubeconfig(connection::read_kubeconfig(file)?)
            .with_context(|| format!("invalid --hub-kubeconfig {}", file.display()))?;
        host.store_kubeconfig(&kubeconfig)
            .await
            .context("cannot store the kubeconfig in the host cluster")?;
        values["kubeconfigSecret"] = EXTERNAL_KUBECONFIG_SECRET.into();
    }
    let chart = temp_directory.path().join("chart");
    let values_file = temp_directory.path().join("values.json");
    std::fs::create_dir(&chart).and_then(|()| CHART_DIRECTORY.extract(&chart))?;
    std::fs::write(&values_file, values.to_string())?;

    let mut helm = host.build_helm_command("upgrade")?;
    helm.arg(chart).args([
        "--install",
        "--create-namespace",
        "--reset-then-reuse-values",
    ]);
    helm.args(
        args.values
            .iter()
            .chain([&values_file])
            .flat_map(|file| [Path::new("--values"), file]),
    );
    helm.args(args.set.iter().map(|setting| format!("--set={setting}")));
    if !args.no_wait {
        helm.arg("--wait")
            .arg(format!("--timeout={}s", args.timeout.as_secs()));
    }
    print_stderr!("Installing the hub in namespace {}", host.namespace);
    run_helm(&mut helm)?;
    let api_server = host
        .get_object(api::STATEFUL_SET, "pennant-api")
        .await?
        .unwrap_or_default();
    if let Some(image) = api_server.get_annotation(TARGET_IMAGE_ANNOTATION) {
        print_stderr!(
            "note: Kubernetes is upgraded by one minor version at a time; run `init` again to \
             continue towards {image}"
        );
    }

    match host.get_object(api::SECRET, "pennant-admin").await? {
        Some(secret) => write_admin_kubeconfig(&secret, &args),
        None => write_stdout("the hub is installed and uses the external API server\n"),
    }
}

/// Reduces `config` to its current context. Fails on credentials that are unusable inside a pod.
fn minify_kubeconfig(mut config: kube::config::Kubeconfig) -> anyhow::Result<String> {
    let current = config
        .current_context
        .clone()
        .context("the kubeconfig has no current-context")?;
    config.contexts.retain(|entry| entry.name == current);
    let context = config
        .contexts
        .first()
        .and_then(|entry| entry.context.clone());
    let context = context.with_context(|| format!("context {current:?} is not defined"))?;
    config
        .clusters
        .retain(|entry| entry.name == context.cluster);
    config
        .auth_infos
        .retain(|entry| Some(&entry.name) == context.user.as_ref());
    ensure!(
        !config.clusters.is_empty(),
        "cluster {:?} is not defined",
        context.cluster
    );
    let config = serde_json::to_value(config)?;
    if let Some(field) = find_local_reference(&config) {
        anyhow::bail!(
            "{field} is not usable inside a pod: embed a token or certificate data in the kubeconfig"
        );
    }
    Ok(config.to_string())
}

/// Returns a field of `kubeconfig` that runs a command or reads a file.
pub(crate) fn find_local_reference(kubeconfig: &Value) -> Option<&'static str> {
    let users = as_items(&kubeconfig["users"])
        .iter()
        .map(|entry| &entry["user"]);
    let clusters = as_items(&kubeconfig["clusters"])
        .iter()
        .map(|entry| &entry["cluster"]);
    let entries = users.chain(clusters);
    [
        "exec",
        "auth-provider",
        "tokenFile",
        "client-certificate",
        "client-key",
        "certificate-authority",
    ]
    .into_iter()
    .find(|field| entries.clone().any(|entry| !entry[field].is_null()))
}

/// Writes the administrator kubeconfig. Fails if the file exists with different content.
fn write_admin_kubeconfig(secret: &Value, args: &InitArgs) -> anyhow::Result<()> {
    let mut kubeconfig =
        parse_yaml(&decode_secret_text(secret, "kubeconfig").context(INVALID_KUBECONFIG_MESSAGE)?)?;
    let server = kubeconfig
        .pointer_mut("/clusters/0/cluster/server")
        .context(INVALID_KUBECONFIG_MESSAGE)?;
    *server = args.address.to_string().trim_end_matches('/').into();
    let text = to_yaml(&kubeconfig);
    let file = &args.write_kubeconfig;
    let display_path = escape_control_chars(&file.display().to_string());
    if std::fs::read(file)
        .ok()
        .is_none_or(|existing| existing != text.as_bytes())
    {
        let created = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(file);
        created
            .and_then(|mut created| created.write_all(text.as_bytes()))
            .with_context(|| {
                format!(
                    "the hub is installed, but {display_path} was not written; repeat the command \
                     with --write-kubeconfig FILE"
                )
            })?;
    }
    if args.address == PORT_FORWARD_URL {
        print_stderr!(
            "To connect to the hub, run: kubectl port-forward -n {} service/pennant-api 6443",
            secret.namespace()
        );
    }
    write_stdout(format!(
        "the hub is installed, and its kubeconfig is {display_path}\n"
    ))
}

/// Uninstalls the release. No object is deleted through the hub's API, so members are not changed.
pub(crate) async fn run_deinit(
    DeinitArgs { purge }: DeinitArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let host = HostCluster::new(connection_args).await?;
    let mut helm = host.build_helm_command("uninstall")?;
    run_helm(helm.args(purge.then_some("--ignore-not-found")))?;
    host.delete_object(api::SECRET, EXTERNAL_KUBECONFIG_SECRET)
        .await?;
    if purge {
        let data_claims = (0..3).map(|index| format!("data-pennant-api-{index}"));
        for name in data_claims.chain(["pennant-snapshots".to_owned()]) {
            host.delete_object(api::PVC, &name).await?;
        }
        for name in ["pennant-keys", "pennant-storage"] {
            host.delete_object(api::SECRET, name).await?;
        }
    } else {
        print_stderr!(
            "The hub's data is retained, and `pennant init` reuses it. Pass --purge to delete it."
        );
    }
    write_stdout("the hub is uninstalled; workloads on members keep running\n")
}
