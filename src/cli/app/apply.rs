//! `pennant app apply`.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};

use super::renderer::get_renderer;
use super::{ApplicationArgs, bundles};
use crate::api::application::{
    ApplicationSpec, HelmSource, LocalObjectRef, get_reference_namespace,
};
use crate::api::object::ObjectExt;
use crate::application::values::list_large_integer_paths;
use crate::cli::connection::ConnectionArgs;
use crate::cli::input::ManifestArgs;
use crate::cli::objects::apply::{ApplyFlags, apply_documents, validate_documents};
use crate::cli::objects::print_progress;
use crate::manifest::{ManifestDocument, SourceLocation};
use crate::runtime::client::{Client, WriteMode};

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("source").args(["chart", "files", "kustomization"]).required(true)))]
pub(crate) struct AppApplyArgs {
    #[command(flatten)]
    application: ApplicationArgs,
    #[command(flatten)]
    chart: ChartArgs,
    #[command(flatten)]
    input: ManifestArgs,
    /// An application that must be healthy on a member first, as NAME or clusterapplication/NAME
    #[arg(long, value_name = "NAME")]
    depends_on: Vec<String>,
    #[command(flatten)]
    placement: PlacementArgs,
    /// Also create the namespace on the hub, which propagates it to every member
    #[arg(long)]
    create_namespace: bool,
    /// Validate on the server without storing anything
    #[arg(long)]
    dry_run: bool,
}

#[derive(clap::Args)]
pub(super) struct PlacementArgs {
    /// Also generate a policy that propagates the application to every member
    #[arg(long, conflicts_with = "clusters")]
    pub(super) all_clusters: bool,
    /// Also generate a policy that propagates the application to these members
    #[arg(
        short = 'C',
        long = "cluster",
        value_name = "NAME,...",
        value_delimiter = ','
    )]
    pub(super) clusters: Vec<String>,
}

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct ChartArgs {
    /// A chart directory or .tgz file to upload, or https://REPOSITORY/CHART or
    /// oci://REGISTRY/PATH/CHART for the hub to download
    #[arg(long, value_name = "REF")]
    pub(super) chart: Option<String>,
    /// The version of a chart in a repository [default: the latest, which is then pinned]
    #[arg(long, value_name = "VERSION", requires = "chart")]
    version: Option<String>,
    /// A Secret on the hub with the repository's `username` and `password`, or its `ca.crt`
    #[arg(long, value_name = "NAME", requires = "chart")]
    repository_secret: Option<String>,
    /// Connect to the OCI registry without TLS
    #[arg(long, requires = "chart")]
    plain_http: bool,
    /// A YAML file of values; a later file takes precedence
    #[arg(long = "values", value_name = "FILE")]
    value_files: Vec<String>,
    /// Values with helm's syntax, such as image.tag=v2,replicas=3
    #[arg(long = "set", value_name = "KEY=VALUE")]
    assignments: Vec<String>,
    /// Like --set, but every value is a string
    #[arg(long = "set-string", value_name = "KEY=VALUE")]
    string_assignments: Vec<String>,
    /// Values in the key values.yaml of secret/NAME or configmap/NAME on the hub
    #[arg(long, value_name = "KIND/NAME")]
    values_from: Vec<String>,
}

impl ChartArgs {
    pub(super) fn has_values(&self) -> bool {
        !self.format_value_flags().is_empty() || !self.values_from.is_empty()
    }

    fn format_value_flags(&self) -> Vec<String> {
        let flags = [
            ("values", &self.value_files),
            ("set", &self.assignments),
            ("set-string", &self.string_assignments),
        ];
        let flags = flags.into_iter();
        flags
            .flat_map(|(flag, values)| values.iter().map(move |value| format!("--{flag}={value}")))
            .collect()
    }

    /// Sets `spec.values` and `spec.valuesFrom` of `application`.
    pub(super) async fn set_values(&self, application: &mut Value) -> anyhow::Result<()> {
        ensure!(
            !self.value_files.iter().any(|file| file == "-"),
            "--values: standard input is not supported; pass a file"
        );
        let flags = self.format_value_flags();
        if !flags.is_empty() {
            application["spec"]["values"] = get_renderer()?.merge_value_flags(&flags).await?;
        }
        if !list_large_integer_paths(&application["spec"]["values"]).is_empty() {
            let mut flags = flags;
            flags.retain(|flag| !flag.starts_with("--values="));
            let paths = list_large_integer_paths(&get_renderer()?.merge_value_flags(&flags).await?);
            if !paths.is_empty() {
                application["spec"]["integerPaths"] = paths.into();
            }
        }
        let parse_reference = |reference: &String| match reference.split_once('/') {
            Some(("secret", name)) => Ok(json!({"secretRef": {"name": name}})),
            Some(("configmap", name)) => Ok(json!({"configMapRef": {"name": name}})),
            _ => {
                bail!("--values-from: expected secret/NAME or configmap/NAME, found {reference:?}")
            }
        };
        if !self.values_from.is_empty() {
            let references = self.values_from.iter().map(parse_reference);
            application["spec"]["valuesFrom"] = references.collect::<anyhow::Result<_>>()?;
        }
        Ok(())
    }

    /// Sets `spec.source` of `application` to `reference`, the value of `--chart`. Returns the
    /// Secrets of its bundle, if it is local.
    pub(super) async fn set_source(
        &self,
        hub: &Client,
        reference: &str,
        application: &mut Value,
    ) -> anyhow::Result<Vec<Value>> {
        if !reference.contains("://") {
            let path = Path::new(reference);
            ensure!(
                path.exists(),
                "--chart: {reference} does not exist; for a chart in a repository, pass \
                 https://REPOSITORY/CHART or oci://REGISTRY/PATH/CHART"
            );
            ensure!(
                self.version.is_none() && self.repository_secret.is_none() && !self.plain_http,
                "--version, --repository-secret and --plain-http require a chart in a repository"
            );
            let archive = get_renderer()?.package_chart(path).await?;
            return Ok(bundles::attach_bundle(application, &archive));
        }
        let (repository, chart) = reference
            .rsplit_once('/')
            .filter(|(repository, _)| repository.contains("://"))
            .context("--chart: the URL must end with the chart's name")?;
        let mut source = HelmSource {
            repository: repository.to_owned(),
            chart: chart.to_owned(),
            version: self.version.clone().unwrap_or_else(|| "0.0.0".into()),
            secret_ref: self
                .repository_secret
                .clone()
                .map(|name| LocalObjectRef { name }),
            plain_http: self.plain_http,
        };
        application["spec"]["source"]["helm"] = serde_json::to_value(&source)?;
        // The URL is validated before helm receives it.
        ApplicationSpec::from_object(application)?;
        if self.version.is_none() {
            source.version.clear();
            let key = application.to_key();
            let namespace = get_reference_namespace(&key);
            let version = get_renderer()?.find_latest_version(hub.into(), namespace, &source);
            application["spec"]["source"]["helm"]["version"] = version.await?.into();
        }
        Ok(Vec::new())
    }
}

fn parse_dependency(reference: &str) -> anyhow::Result<Value> {
    Ok(match reference.split_once('/') {
        None => json!({"name": reference}),
        Some(("application", name)) => json!({"kind": "Application", "name": name}),
        Some(("clusterapplication", name)) => json!({"kind": "ClusterApplication", "name": name}),
        Some(_) => bail!(
            "--depends-on: expected NAME, application/NAME or clusterapplication/NAME, found \
             {reference:?}"
        ),
    })
}

/// Validates `objects`, which were built from flags.
pub(super) fn build_documents(
    objects: Vec<Value>,
    namespace: &str,
) -> anyhow::Result<Vec<ManifestDocument>> {
    let build_document = |object| ManifestDocument {
        object,
        location: SourceLocation::from_name("command line"),
    };
    let documents: Vec<_> = objects.into_iter().map(build_document).collect();
    validate_documents(&documents, namespace)?;
    Ok(documents)
}

pub(super) fn build_namespace(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
}

pub(super) async fn run_app_apply(
    args: AppApplyArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let hub = connection_args.build_client().await?;
    let namespace = hub.default_namespace();
    let mut application = args.application.build_manifest(namespace, json!({}));
    let mut objects = match &args.chart.chart {
        Some(reference) => {
            // Both run helm.
            let mut with_values = application.clone();
            let ((), secrets) = tokio::try_join!(
                args.chart.set_values(&mut with_values),
                args.chart.set_source(&hub, reference, &mut application),
            )?;
            with_values["spec"]["source"] = application["spec"]["source"].take();
            application = with_values;
            secrets
        }
        None => {
            ensure!(
                !args.chart.has_values(),
                "values require --chart; -f and -k have no templates"
            );
            bundles::attach_bundle(
                &mut application,
                &bundles::pack_manifest_input(&args.input)?,
            )
        }
    };
    if !args.depends_on.is_empty() {
        let dependencies = args
            .depends_on
            .iter()
            .map(|reference| parse_dependency(reference));
        application["spec"]["dependsOn"] = dependencies.collect::<anyhow::Result<_>>()?;
    }
    objects.extend(args.create_namespace.then(|| build_namespace(namespace)));
    objects.push(application);
    let write_mode = if args.dry_run {
        WriteMode::DryRun
    } else {
        WriteMode::Persist
    };
    let flags = ApplyFlags::from_write_mode(write_mode)
        .with_placement(args.placement.all_clusters, args.placement.clusters);
    let documents = build_documents(objects, namespace)?;
    apply_documents(&hub, namespace, documents, &flags, print_progress)
        .await
        .map(drop)
}
