//! The image or chart version of each template on each cluster.
//!
//! Images are those of the plan, or of the stored revision on a cluster that a rollout pins.

use std::collections::{BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use rayon::prelude::*;
use serde::Serialize;
use serde_json::Value;

use super::DEFAULT_PAGE_SIZE;
use super::workloads::{POD_OWNER_KINDS, WorkloadRow};
use crate::api::application::is_application_key;
use crate::api::binding::SharedList;
use crate::api::object::{ObjectExt, ObjectKey, as_items};
use crate::api::rollout::{ClusterRolloutState, Rollout, resolve_template_key};
use crate::cli::app::status::ApplicationReport;
use crate::cli::preview::live::NamespaceScope;
use crate::cli::rollout::history::{read_changed_snapshots, read_snapshot_refs};
use crate::cli::ui::cache::lock_mutex;
use crate::cli::ui::reader::{CachedObjects, PageReader, PlanInputCache};
use crate::preview::diff::mask_object;
use crate::propagation::interpreter::{get_pod_spec_path, parse_image_tag};
use crate::propagation::plan::{
    DependentDemand, ObservedState, PlanContext, PlanInput, RenderedManifest, ResourceTemplate,
    plan_template,
};

/// A stored revision never changes.
pub(super) const REVISION_MAX_AGE: Duration = Duration::from_hours(24);
const DIGEST_PREFIX_LENGTH: usize = 12;

/// By template: a hash of the inputs, and the versions that follow from them.
pub(crate) type VersionCache = HashMap<ObjectKey, (u64, Arc<TemplateVersions>)>;

#[derive(Clone, Default, Serialize)]
pub(super) struct Version {
    /// The image tags or the chart version. Clusters that differ in it are skewed.
    label: String,
    /// The image references, or the chart's `appVersion`.
    detail: String,
}

#[derive(Default)]
pub(crate) struct TemplateVersions(Vec<(SharedList<String>, Version)>);

impl TemplateVersions {
    pub(super) fn find_version(&self, cluster: &str) -> Option<&Version> {
        self.0
            .iter()
            .find(|(names, _)| names.iter().any(|name| name == cluster))
            .map(|(_, version)| version)
    }

    pub(super) fn has_skew(&self) -> bool {
        let labels = self.0.iter().map(|(_, version)| &version.label);
        labels
            .filter(|label| !label.is_empty())
            .collect::<BTreeSet<_>>()
            .len()
            > 1
    }
}

fn describe_images(manifests: &[Arc<RenderedManifest>]) -> Version {
    let mut object = manifests
        .first()
        .map(|manifest| manifest.parse_object())
        .unwrap_or_default();
    mask_object(&mut object);
    let pod_spec = get_pod_spec_path(&object)
        .and_then(|path| object.pointer(path))
        .unwrap_or(&Value::Null);
    let images: Vec<&str> = as_items(&pod_spec["containers"])
        .iter()
        .filter_map(|container| container["image"].as_str())
        .collect();
    let format_tag = |image: &&str| match (parse_image_tag(image), image.split_once("@sha256:")) {
        (Some(""), Some((_, digest))) => format!("@{digest:.DIGEST_PREFIX_LENGTH$}"),
        (Some(""), None) => "latest".to_owned(),
        (tag, _) => tag.unwrap_or(image).to_owned(),
    };
    Version {
        label: Vec::from_iter(images.iter().map(format_tag)).join(", "),
        detail: images.join(", "),
    }
}

fn describe_chart_versions(application: &Value) -> TemplateVersions {
    let report = ApplicationReport::from_object(application)
        .map(|report| serde_json::json!(report))
        .unwrap_or_default();
    let describe_member = |member: &Value| {
        let read_field = |name: &str| member[name].as_str().unwrap_or_default().to_owned();
        let detail = format!(
            "chart {}, app {}",
            read_field("chartVersion"),
            read_field("appVersion")
        );
        (
            [read_field("name")].into(),
            Version {
                label: read_field("chartVersion"),
                detail,
            },
        )
    };
    TemplateVersions(
        as_items(&report["members"])
            .iter()
            .map(describe_member)
            .collect(),
    )
}

fn plan_image_versions(
    context: &PlanContext,
    row: &WorkloadRow,
    object: Value,
) -> TemplateVersions {
    let input = PlanInput {
        template: &ResourceTemplate::new(object),
        prior_binding: row.binding,
        dependent_demand: &DependentDemand::default(),
        crd_uid: "",
        get_observed_state: &|_| ObservedState::default(),
        now: jiff::Timestamp::now(),
    };
    let groups = plan_template(context, &input).groups;
    TemplateVersions(
        groups
            .iter()
            .map(|group| {
                (
                    group.iter_cluster_names().map(str::to_owned).collect(),
                    describe_images(group.manifests()),
                )
            })
            .collect(),
    )
}

/// Returns the Clusters and policies of the page's namespace, and a hash of what they select by.
async fn read_plan_context(reader: &PageReader) -> anyhow::Result<(PlanContext, u64)> {
    let cache = PlanInputCache {
        reader,
        is_included: &|object| object.as_binding().is_none(),
    };
    let scope = match reader.namespace.as_str() {
        "" => NamespaceScope::All,
        namespace => NamespaceScope::from_namespaces([namespace]),
    };
    let hub = cache
        .create_hub_reader()
        .await?
        .read_base_objects(scope)
        .await?;
    let (mut context, mut hasher) = (PlanContext::default(), DefaultHasher::new());
    for (key, object) in hub
        .objects
        .iter()
        .filter(|(key, _)| PlanContext::is_context_kind(key))
    {
        // The Fleet page reports an invalid object.
        _ = context.insert_object(object);
        (
            key,
            &object["spec"],
            object.labels(),
            &object["metadata"]["annotations"],
        )
            .hash(&mut hasher);
    }
    Ok((context, hasher.finish()))
}

/// Returns the versions of `rows`, and the error if images could not be planned.
pub(super) async fn load_versions(
    reader: &PageReader,
    rows: &[WorkloadRow<'_>],
) -> (
    HashMap<ObjectKey, Arc<TemplateVersions>>,
    Option<anyhow::Error>,
) {
    let has_images = |row: &WorkloadRow| {
        row.binding.is_some() && POD_OWNER_KINDS.iter().any(|kind| kind.matches_key(row.key))
    };
    // The read waits for complete lists.
    let context = if rows.iter().any(has_images) && !reader.is_incomplete.get() {
        read_plan_context(reader).await.map(Some)
    } else {
        Ok(None)
    };
    let plan_context = context.as_ref().ok().and_then(Option::as_ref);
    let version_cache = &reader.cache.versions;
    let load_row = |row: &WorkloadRow| {
        let template = row.template?;
        let plan_context = if is_application_key(row.key) {
            None
        } else {
            Some(plan_context.filter(|_| has_images(row))?)
        };
        let mut hasher = DefaultHasher::new();
        (
            plan_context.map(|(_, hash)| hash),
            &template.resource_version,
            row.binding.map(|binding| binding.metadata.generation),
        )
            .hash(&mut hasher);
        let input_hash = hasher.finish();
        let cached = lock_mutex(version_cache)
            .get(row.key)
            .filter(|(hash, _)| *hash == input_hash)
            .cloned();
        let versions = cached.map(|(_, versions)| versions).unwrap_or_else(|| {
            let versions = Arc::new(match plan_context {
                Some((context, _)) => plan_image_versions(context, row, template.parse_object()),
                None => describe_chart_versions(&template.parse_object()),
            });
            lock_mutex(version_cache).insert(row.key.clone(), (input_hash, versions.clone()));
            versions
        });
        Some((row.key.clone(), versions))
    };
    // One page stays on this thread, since a filter for skew can occupy the pool for seconds.
    let versions = rows
        .par_iter()
        .with_min_len(DEFAULT_PAGE_SIZE)
        .filter_map(load_row)
        .collect();
    (versions, context.err())
}

/// The clusters that the newest revision changes, each with its current revision.
fn iter_cluster_revisions(rollout: &Rollout) -> impl Iterator<Item = (&String, u64)> {
    let statuses = rollout.status.iter_cluster_statuses();
    statuses
        .filter(|(_, status)| status.state != ClusterRolloutState::Unchanged)
        .map(|(name, status)| (name, status.revision))
}

pub(super) fn is_revision_skewed(rollout: &Rollout) -> bool {
    iter_cluster_revisions(rollout)
        .map(|(_, revision)| revision)
        .collect::<BTreeSet<_>>()
        .len()
        > 1
}

/// Lists the templates of `rollout`. A long list is stored in Secrets, and is empty until it is read.
pub(super) async fn list_rollout_templates(
    reader: &PageReader,
    rollout: &Rollout,
) -> Vec<ObjectKey> {
    if rollout.status.pages.objects.is_empty() {
        return rollout.iter_template_keys().collect();
    }
    let key = format!(
        "templates/{}/{}",
        rollout.metadata.uid, rollout.status.revision
    );
    let (hub, rollout) = (reader.get_hub().clone(), rollout.clone());
    let load = move || async move {
        let refs = read_snapshot_refs(&hub, &rollout, Some(rollout.status.revision)).await?;
        Ok(Vec::from_iter(refs.iter().map(|entry| {
            resolve_template_key(&entry.object, rollout.get_template_namespace())
        })))
    };
    let keys = reader
        .load_memoized(key, REVISION_MAX_AGE, Duration::ZERO, load)
        .await;
    keys.map(|keys| keys.to_vec()).unwrap_or_default()
}

/// Indexes by template the Rollouts that keep a cluster on an earlier revision.
pub(super) async fn index_pinned_rollouts<'a>(
    reader: &PageReader,
    rollouts: &'a CachedObjects,
) -> HashMap<ObjectKey, &'a Rollout> {
    let mut index = HashMap::new();
    for rollout in rollouts.iter().filter_map(|object| object.as_rollout()) {
        if iter_cluster_revisions(rollout).any(|(_, revision)| revision != rollout.status.revision)
        {
            index.extend(
                list_rollout_templates(reader, rollout)
                    .await
                    .into_iter()
                    .map(|key| (key, rollout)),
            );
        }
    }
    index
}

/// Returns the version of `template` on each cluster that `rollout` pins. A caller who cannot read
/// the stored revision gets its number.
pub(super) async fn load_pinned_versions(
    reader: &PageReader,
    rollout: &Rollout,
    template: &ObjectKey,
) -> HashMap<String, Version> {
    let pinned: Vec<_> = iter_cluster_revisions(rollout)
        .filter(|(_, revision)| *revision != rollout.status.revision)
        .collect();
    let mut versions = HashMap::new();
    for revision in pinned
        .iter()
        .map(|(_, revision)| *revision)
        .collect::<BTreeSet<_>>()
    {
        let key = format!("images/{}/{revision}/{template}", rollout.metadata.uid);
        let (hub, rollout, template) =
            (reader.get_hub().clone(), rollout.clone(), template.clone());
        let load = move || async move {
            let mut refs = read_snapshot_refs(&hub, &rollout, Some(revision)).await?;
            refs.retain(|entry| {
                resolve_template_key(&entry.object, rollout.get_template_namespace()) == template
            });
            let snapshots = read_changed_snapshots(&hub, &rollout, &refs, &[]).await?;
            let versions = snapshots.iter().flat_map(|snapshot| {
                snapshot.iter_cluster_names().map(|name| {
                    (
                        name.to_owned(),
                        describe_images(snapshot.get_manifests(name)),
                    )
                })
            });
            Ok(versions.collect::<HashMap<_, _>>())
        };
        let stored = reader
            .load_memoized(key, REVISION_MAX_AGE, Duration::ZERO, load)
            .await
            .unwrap_or_default();
        let label = if revision == 0 {
            String::new()
        } else {
            format!("revision {revision}")
        };
        let fallback = Version {
            label,
            detail: String::new(),
        };
        for (name, _) in pinned.iter().filter(|(_, other)| *other == revision) {
            versions.insert(
                (*name).clone(),
                stored.get(*name).unwrap_or(&fallback).clone(),
            );
        }
    }
    versions
}
