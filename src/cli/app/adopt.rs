//! `pennant app adopt`.

mod handover;
mod release;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde_json::{Map, Value, json};

use self::handover::HubTemplates;
use self::release::HelmRelease;
use super::apply::{ChartArgs, PlacementArgs, build_documents, build_namespace};
use super::renderer::render_application;
use super::{ApplicationArgs, bundles};
use crate::api::application::get_reference_namespace;
use crate::api::application::status::ApplicationStatus;
use crate::api::object::{ObjectExt, escape_control_chars, set_metadata_entry};
use crate::api::{self, decode_field, labels, selector};
use crate::application::values::list_large_integer_paths;
use crate::cli::connection::ConnectionArgs;
use crate::cli::objects::apply::{ApplyFlags, apply_documents, generated_policies};
use crate::cli::objects::print_progress;
use crate::cli::preview::live::{self, NamespaceScope};
use crate::cli::{clients, write_stdout};
use crate::manifest::to_yaml;
use crate::preview::SecretVisibility;
use crate::preview::adoption::{ReleaseDiff, ReleaseDiffOptions, ReleaseOrigin, diff_release};
use crate::propagation::interpreter::inert::HUB_ONLY_LABEL;
use crate::propagation::plan::ADOPTED_CLUSTERS_ANNOTATION;
use crate::runtime::client::{self, Client};
use crate::runtime::duration::parse_duration;
use crate::runtime::poll::poll_until_none;
use crate::runtime::progress::Progress;
use crate::runtime::stderr::print_stderr;

#[derive(clap::Args)]
pub(crate) struct AppAdoptArgs {
    #[command(flatten)]
    application: ApplicationArgs,
    #[command(flatten)]
    chart: ChartArgs,
    #[command(flatten)]
    placement: PlacementArgs,
    /// Adopt the release. Without it, only the diff is printed
    #[arg(short, long)]
    yes: bool,
    /// Print the values from Secrets, including the release's values, in the diff
    #[arg(long)]
    show_secrets: bool,
    /// How long to wait for each step on the members
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = parse_duration)]
    timeout: Duration,
}

/// The installations of one release.
enum InstalledRelease {
    /// By member name.
    Members(BTreeMap<String, (Client, HelmRelease)>),
    Hub(HelmRelease, HubTemplates),
}

impl InstalledRelease {
    /// Looks on the hub, and then on `clusters` or on every member if that is empty.
    async fn find_release(hub: &Client, name: &str, clusters: &[String]) -> anyhow::Result<Self> {
        let namespace = hub.default_namespace();
        if let Some(release) = HelmRelease::read_from_cluster(hub, namespace, name).await? {
            let mut templates = HubTemplates::read_from_hub(hub, &release.objects).await?;
            if templates.clusters.is_empty() {
                templates.clusters = clusters.to_vec();
            }
            ensure!(
                !templates.clusters.is_empty(),
                "the release on the hub is propagated to no member; pass --cluster"
            );
            return Ok(Self::Hub(release, templates));
        }
        let mut releases = BTreeMap::new();
        for cluster in clients::select_clusters(hub, clusters).await? {
            let read_release = async {
                let member = clients::connect_to_member(hub, &cluster).await?;
                let release = HelmRelease::read_from_cluster(&member, namespace, name).await?;
                anyhow::Ok(release.map(|release| (member, release)))
            };
            let release = read_release
                .await
                .with_context(|| format!("member {}", cluster.name()))?;
            releases.extend(release.map(|release| (cluster.name().to_owned(), release)));
        }
        ensure!(
            !releases.is_empty(),
            "neither the hub nor a member has a Helm release {name} in namespace {namespace}; \
             `pennant app list` shows those that are already adopted"
        );
        Ok(Self::Members(releases))
    }

    /// The release of each member that has it.
    fn index_by_member(&self) -> BTreeMap<&str, &HelmRelease> {
        match self {
            Self::Members(releases) => releases
                .iter()
                .map(|(name, (_, release))| (name.as_str(), release))
                .collect(),
            Self::Hub(release, templates) => templates
                .clusters
                .iter()
                .map(|name| (name.as_str(), release))
                .collect(),
        }
    }
}

/// The entries that `first` and `second` share, at any depth.
fn intersect_values(first: &Value, second: &Value) -> Option<Value> {
    match (first, second) {
        (Value::Object(fields), Value::Object(others)) => {
            let intersect_field = |(key, value): (&String, &Value)| {
                Some((key.clone(), intersect_values(value, others.get(key)?)?))
            };
            Some(
                fields
                    .iter()
                    .filter_map(intersect_field)
                    .collect::<Map<_, _>>()
                    .into(),
            )
        }
        _ => (first == second).then(|| first.clone()),
    }
}

/// The entries of `values` that `base`, a subset of it, lacks.
fn subtract_values(values: &Value, base: &Value) -> Value {
    let (Value::Object(fields), Value::Object(base)) = (values, base) else {
        return values.clone();
    };
    let subtract_field = |(key, value): (&String, &Value)| match base.get(key) {
        Some(base) if base == value => None,
        base => Some((
            key.clone(),
            subtract_values(value, base.unwrap_or(&Value::Null)),
        )),
    };
    fields
        .iter()
        .filter_map(subtract_field)
        .collect::<Map<_, _>>()
        .into()
}

/// Helm stores values in a Secret, so they stay in Secrets: one with those that all members share,
/// and one for each member that has others. Sets `spec.valuesFrom`, and returns the Secrets.
fn attach_release_values(
    application: &mut Value,
    releases: &BTreeMap<&str, &HelmRelease>,
) -> Vec<Value> {
    let key = application.to_key();
    let common_values = releases
        .values()
        .map(|release| release.values.clone())
        .reduce(|common, values| intersect_values(&common, &values).unwrap_or_default())
        .unwrap_or_default();
    let name = format!("{}-values", key.name());
    let mut values_by_name = vec![(name.clone(), common_values.clone())];
    for (cluster, release) in releases {
        values_by_name.push((
            format!("{name}-{cluster}"),
            subtract_values(&release.values, &common_values),
        ));
    }
    values_by_name.retain(|(_, values)| *values != json!({}));
    let mut references = Vec::new();
    if values_by_name
        .iter()
        .any(|(secret_name, _)| *secret_name == name)
    {
        references.push(json!({"secretRef": {"name": name}}));
    }
    if values_by_name.len() > references.len() {
        let reference = json!({"name": format!("{name}-${{cluster.name}}")});
        references.push(json!({"secretRef": reference, "optional": true}));
    }
    if !references.is_empty() {
        application["spec"]["valuesFrom"] = references.into();
    }
    let build_secret = |(name, values): (String, Value)| {
        let metadata = json!({
            "name": name,
            "namespace": get_reference_namespace(&key),
            "labels": {HUB_ONLY_LABEL: "true"},
        });
        let mut secret = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": metadata,
            "stringData": {"values.yaml": to_yaml(&values)},
        });
        api::secret::merge_string_data(&mut secret);
        secret
    };
    values_by_name.into_iter().map(build_secret).collect()
}

/// Builds the hub objects of the adoption, with the application last.
async fn build_objects(
    hub: &Client,
    args: &AppAdoptArgs,
    releases: &BTreeMap<&str, &HelmRelease>,
) -> anyhow::Result<Vec<Value>> {
    let namespace = hub.default_namespace();
    let mut application = args.application.build_manifest(namespace, json!({}));
    let member_names: Vec<_> = releases.keys().map(|name| name.to_string()).collect();
    set_metadata_entry(
        &mut application,
        "annotations",
        labels::CONFLICT_RESOLUTION,
        "overwrite",
    );
    set_metadata_entry(
        &mut application,
        "annotations",
        ADOPTED_CLUSTERS_ANNOTATION,
        member_names.join(","),
    );
    let mut objects = match &args.chart.chart {
        Some(reference) => {
            args.chart
                .set_source(hub, reference, &mut application)
                .await?
        }
        None => {
            let archives = releases.values().map(|release| release.pack_chart());
            let mut archives = archives.collect::<anyhow::Result<Vec<_>>>()?;
            archives.dedup();
            let [archive] = &archives[..] else {
                bail!("the members have different charts or chart versions; pass --chart");
            };
            bundles::attach_bundle(&mut application, archive)
        }
    };
    if args.chart.has_values() {
        args.chart.set_values(&mut application).await?;
    } else {
        for secret in attach_release_values(&mut application, releases) {
            let path = client::build_object_path(api::SECRET, secret.namespace(), secret.name());
            ensure!(
                hub.get_object(path)
                    .await?
                    .is_none_or(|existing| existing["data"] == secret["data"]),
                "{} already exists with other data; delete it, or pass --values-from",
                secret.to_key()
            );
            objects.push(secret);
        }
    }
    let namespace_path = client::build_object_path(api::NAMESPACE, "", namespace);
    if !args.application.cluster_scoped && matches!(hub.get_object(namespace_path).await, Ok(None))
    {
        objects.push(build_namespace(namespace));
    }
    let target_clusters = match &args.placement {
        PlacementArgs {
            all_clusters: true, ..
        } => &[][..],
        PlacementArgs { clusters, .. } if !clusters.is_empty() => clusters,
        _ => &member_names,
    };
    objects.push(generated_policies::build_policy(
        &application,
        target_clusters,
    ));
    objects.push(application);
    Ok(objects)
}

/// Computes what storing `objects` would change on each member.
async fn compute_release_diff(
    hub: &Client,
    args: &AppAdoptArgs,
    installed: &InstalledRelease,
    objects: &[Value],
) -> anyhow::Result<ReleaseDiff> {
    let key = args.application.build_key(hub.default_namespace());
    let scope = NamespaceScope::from_namespaces([key.namespace()]);
    let plan_set = live::plan_hub_changes(hub, scope, objects).await?;
    let origin = match installed {
        InstalledRelease::Members(_) => ReleaseOrigin::Member,
        InstalledRelease::Hub(..) => ReleaseOrigin::Hub,
    };
    let releases = installed.index_by_member().into_iter();
    let release_objects = releases
        .map(|(name, release)| (name, &release.objects[..]))
        .collect();
    let options = ReleaseDiffOptions {
        origin,
        secret_visibility: SecretVisibility::from_flag(args.show_secrets),
        renderer: render_application,
    };
    diff_release(&plan_set, &key, &release_objects, options)
        .map_err(|cause| anyhow::anyhow!(escape_control_chars(&cause)))
}

/// Returns the result of [`build_objects`] and its diff. Helm's record does not say which numbers
/// were integers, so the variant that is closer to the installed objects is chosen.
async fn plan_adoption(
    hub: &Client,
    args: &AppAdoptArgs,
    installed: &InstalledRelease,
) -> anyhow::Result<(Vec<Value>, ReleaseDiff)> {
    let releases = installed.index_by_member();
    let objects = build_objects(hub, args, &releases).await?;
    let diff = compute_release_diff(hub, args, installed, &objects).await?;
    let paths: BTreeSet<String> = (releases.values())
        .flat_map(|release| list_large_integer_paths(&release.values))
        .collect();
    if diff.change_count == 0 || paths.is_empty() || args.chart.has_values() {
        return Ok((objects, diff));
    }
    let mut variant = objects.clone();
    if let Some(application) = variant.last_mut() {
        application["spec"]["integerPaths"] = json!(paths);
    }
    let rank_diff = |diff: &ReleaseDiff| (diff.change_count, diff.text.len());
    Ok(
        match compute_release_diff(hub, args, installed, &variant).await {
            Ok(other) if rank_diff(&other) < rank_diff(&diff) => (variant, other),
            _ => (objects, diff),
        },
    )
}

/// From here on, an existing object that a later revision renders is a conflict again.
async fn remove_overwrite_annotation(
    hub: &Client,
    application: &ApplicationArgs,
) -> anyhow::Result<()> {
    let key = application.build_key(hub.default_namespace());
    let path = application.build_path(hub.default_namespace());
    let patch = json!({"metadata": {"annotations": {labels::CONFLICT_RESOLUTION: null}}});
    hub.send_request(client::ApiRequest::merge_patch(path, &patch))
        .await
        .with_context(|| format!("cannot update the annotations of {key}"))?;
    Ok(())
}

async fn wait_for_adoption(
    hub: &Client,
    args: &AppAdoptArgs,
    installed: &InstalledRelease,
    remedy: &str,
) -> anyhow::Result<()> {
    let members = Vec::from_iter(installed.index_by_member().into_keys());
    let _progress = Progress::start_spinner("Waiting for the members");
    let key = args.application.build_key(hub.default_namespace());
    let path = args.application.build_path(hub.default_namespace());
    let find_pending_member = async || {
        let object = hub
            .get_object(&path)
            .await?
            .with_context(|| format!("{key} was deleted"))?;
        let (status, _) = decode_field::<ApplicationStatus>(&object, "status")?;
        let is_current = status.observed_generation == object.generation();
        anyhow::Ok(members.iter().find_map(|member| {
            let mut groups = status.clusters.iter().filter(|_| is_current);
            match groups.find(|group| group.names.iter().any(|name| name == member)) {
                Some(group) if group.state.is_applied() => None,
                Some(group) => Some(format!("{member} is {}: {}", group.state, group.message)),
                None => Some(format!("{member} has no status")),
            }
        }))
    };
    match poll_until_none(args.timeout, find_pending_member).await? {
        Some(cause) => bail!(
            "{key} is not applied after {:?}: {}; {remedy}",
            args.timeout,
            escape_control_chars(&cause)
        ),
        None => Ok(()),
    }
}

/// Prints the diff. With `--yes`, stores the application and waits until it has the member objects.
async fn store_application(
    hub: &Client,
    args: &AppAdoptArgs,
    installed: &InstalledRelease,
) -> anyhow::Result<()> {
    let namespace = hub.default_namespace();
    let (objects, diff) = plan_adoption(hub, args, installed).await?;
    let documents = build_documents(objects, namespace)?;
    write_stdout(diff.text)?;
    if let InstalledRelease::Hub(..) = installed {
        HubTemplates::check_shared_objects(hub, diff.rendered_keys.into_iter()).await?;
    }
    if !args.yes {
        return Ok(());
    }
    if let InstalledRelease::Hub(_, templates) = installed {
        let flags = ApplyFlags::from_write_mode(client::WriteMode::DryRun);
        apply_documents(hub, namespace, documents.clone(), &flags, |_| {}).await?;
        templates
            .delete_preserving_members(hub, args.timeout)
            .await?;
    }
    let flags = ApplyFlags::default();
    apply_documents(hub, namespace, documents, &flags, print_progress).await?;
    let remedy = "repeat the command to finish the adoption";
    wait_for_adoption(hub, args, installed, remedy).await?;
    remove_overwrite_annotation(hub, &args.application).await
}

pub(super) async fn run_app_adopt(
    args: AppAdoptArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let name = &args.application.name;
    ensure!(
        !name.is_empty() && selector::is_valid_label_value(name),
        "{name:?} is not a valid release name"
    );
    let hub = connection_args.build_client().await?;
    let installed = InstalledRelease::find_release(&hub, name, &args.placement.clusters).await?;
    let key = args.application.build_key(hub.default_namespace());
    let path = args.application.build_path(hub.default_namespace());
    // The members whose records an earlier run has hidden would be dropped from a new placement.
    let members = Vec::from_iter(installed.index_by_member().into_keys()).join(",");
    let is_application_final = (hub.get_object(path).await?).is_some_and(|stored| {
        stored.get_annotation(labels::CONFLICT_RESOLUTION).is_none()
            || stored.get_annotation(ADOPTED_CLUSTERS_ANNOTATION) != Some(&members)
    });
    if is_application_final {
        print_stderr!(
            "{key} exists and stays as it is. Only helm's ownership remains to be ended."
        );
    } else {
        store_application(&hub, &args, &installed).await?;
    }
    if !args.yes {
        print_stderr!("Nothing was changed. Pass --yes to adopt the release.");
        return Ok(());
    }
    if is_application_final {
        let remedy = "select the member in the application's policy, with conflictResolution: \
                      Overwrite, and repeat the command";
        wait_for_adoption(&hub, &args, &installed, remedy).await?;
        remove_overwrite_annotation(&hub, &args.application).await?;
    }
    match &installed {
        InstalledRelease::Hub(release, _) => release.hide_records(&hub).await?,
        InstalledRelease::Members(releases) => {
            let hub_id = clients::read_hub_id(&hub).await?;
            for (member_name, (member, release)) in releases {
                let finish_adoption = async {
                    handover::remove_helm_field_manager(member, &release.objects).await?;
                    handover::adopt_hook_objects(member, &release.hooks, &hub_id).await?;
                    release.hide_records(member).await
                };
                finish_adoption
                    .await
                    .with_context(|| format!("member {member_name}"))?;
            }
        }
    }
    print_progress(&format!("release {name} adopted; helm no longer lists it"));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::application::values::merge_values;

    #[test]
    fn common_and_member_values_merge_to_the_original() {
        let first = json!({"a": {"b": 1, "c": [1]}, "d": null, "e": {"f": 1}, "g": {}});
        let second = json!({"a": {"b": 1, "c": [2], "h": 1}, "d": null, "e": 1});
        let common = intersect_values(&first, &second).unwrap();
        assert_eq!(common, json!({"a": {"b": 1}, "d": null}));
        for values in [first, second] {
            let mut merged = common.clone();
            merge_values(&mut merged, subtract_values(&values, &common));
            assert_eq!(merged, values);
        }
    }
}
