//! Content-addressed snapshots of a template's manifests on all clusters.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use ring::hmac;
use serde_json::Value;

use crate::api::binding::{BindingDependency, TargetCluster};
use crate::api::object::{ObjectExt, ObjectKey, compute_digest};
use crate::api::rollout::{RolloutRevision, SnapshotRef, references_template};
use crate::api::{CONFIG_MAP, SECRET};
use crate::propagation::plan;
use crate::propagation::plan::{PlanContext, RenderGroup, RenderedManifest};

/// The manifests that some clusters of a snapshot share.
#[derive(Debug, PartialEq)]
pub(crate) struct RenderVariant {
    /// Empty if an `omit` rule matches the clusters.
    pub(crate) manifests: Vec<Arc<RenderedManifest>>,
    /// The objects that the manifests reference.
    pub(crate) dependencies: Vec<BindingDependency>,
    /// For divided replicas, the total, which the manifest has in place of one cluster's count. A
    /// failover redistributes replicas, and must neither wait for waves nor create a revision.
    pub(crate) total_replicas: Option<i64>,
    /// The content hash. It is not keyed, so it must not be stored.
    pub(crate) hash: String,
}

impl RenderVariant {
    pub(super) fn new(
        manifests: Vec<Arc<RenderedManifest>>,
        dependencies: Vec<BindingDependency>,
        total_replicas: Option<i64>,
    ) -> Self {
        Self {
            hash: compute_variant_hash(&manifests, total_replicas),
            manifests,
            dependencies,
            total_replicas,
        }
    }

    /// The variant of `group`. Reuses an entry of `cached_variants` that has the same hash.
    pub(super) fn from_render_group(
        context: &PlanContext,
        group: &RenderGroup,
        (targets, total_replicas): (&[TargetCluster], Option<i64>),
        cached_variants: &HashMap<&str, &Arc<Self>>,
    ) -> Arc<Self> {
        let cluster_replicas = total_replicas
            .and(group.clusters.first())
            .and_then(|cluster| get_cluster_replicas(targets, &cluster.name));
        let build_undivided = || {
            let ([manifest], total_replicas) = (group.manifests(), total_replicas?) else {
                return None;
            };
            // An override may have replaced the assigned replica count.
            let has_assigned_replicas =
                revise_manifest_replicas(context, manifest, cluster_replicas?)?.json
                    == manifest.json;
            Some((
                vec![
                    revise_manifest_replicas(context, manifest, total_replicas)
                        .filter(|_| has_assigned_replicas)?,
                ],
                Some(total_replicas),
            ))
        };
        let (manifests, total_replicas) =
            build_undivided().unwrap_or_else(|| (group.manifests().to_vec(), None));
        if let Some(&cached_variant) =
            cached_variants.get(compute_variant_hash(&manifests, total_replicas).as_str())
        {
            return cached_variant.clone();
        }
        let mut dependencies = Vec::new();
        for dependency in manifests
            .iter()
            .flat_map(|manifest| plan::list_dependencies(context, &manifest.parse_object()))
            .flatten()
        {
            let is_in_variant = manifests
                .iter()
                .any(|manifest| dependency.object.to_key(manifest.key.namespace()) == manifest.key);
            if !is_in_variant && !dependencies.contains(&dependency) {
                dependencies.push(dependency);
            }
        }
        Arc::new(Self::new(manifests, dependencies, total_replicas))
    }
}

/// The hashed text is part of stored snapshot ids: changing its format restarts every rollout.
fn compute_variant_hash(manifests: &[Arc<RenderedManifest>], total: Option<i64>) -> String {
    let format_object = |manifest: &Arc<RenderedManifest>| {
        format!(
            r#"("{}", {}, {})"#,
            compute_digest(&*manifest.json()),
            manifest.overwrite,
            manifest.retains_replicas
        )
    };
    let manifests: Vec<String> = manifests.iter().map(format_object).collect();
    let total = total.map_or("None".to_owned(), |total| format!("Some({total})"));
    compute_digest(format!("{total} [{}]", manifests.join(", ")))
}

/// The text that identifies `template` in a snapshot id. Changing its format restarts every
/// rollout.
fn format_template_identity(template: &ObjectKey) -> String {
    let kind = template.group_kind();
    let [group, kind, namespace, name] = [
        &kind.group,
        &kind.kind,
        template.namespace(),
        template.name(),
    ]
    .map(|field| field.chars().map(escape_identity_char).collect::<String>());
    format!(r#"Key((GroupKind {{ group: "{group}", kind: "{kind}" }}, "{namespace}", "{name}"))"#)
}

fn escape_identity_char(character: char) -> String {
    if character == '\'' {
        character.to_string()
    } else {
        character.escape_debug().to_string()
    }
}

/// The total replicas of `targets`. `None` if replicas are not divided.
pub(crate) fn sum_replicas(targets: &[TargetCluster]) -> Option<i64> {
    targets
        .iter()
        .filter_map(|target| target.replicas)
        .reduce(i64::saturating_add)
}

/// The replicas of `cluster` in `targets`. `None` if replicas are not divided.
pub(crate) fn get_cluster_replicas(targets: &[TargetCluster], cluster: &str) -> Option<i64> {
    // The scheduler sorts its targets, but stored ones are not validated.
    let index = targets
        .binary_search_by(|target| target.name.as_str().cmp(cluster))
        .ok();
    let index = index.or_else(|| targets.iter().position(|target| target.name == cluster))?;
    targets[index].replicas
}

/// Returns `manifest` with its replica count set. `None` if the kind has no replicas.
pub(crate) fn revise_manifest_replicas(
    context: &PlanContext,
    manifest: &RenderedManifest,
    replicas: i64,
) -> Option<Arc<RenderedManifest>> {
    let revised: Value = context
        .interpreters
        .revise_replicas(manifest.parse_object(), replicas)
        .ok()?;
    let json = revised.to_string();
    Some(Arc::new(RenderedManifest {
        fingerprint: compute_digest(&json),
        json: json.into(),
        ..manifest.clone()
    }))
}

/// How a comparison treats a cluster that the earlier snapshot targets but has no variant for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum UnrenderedClusters {
    /// The cluster's first variant is a change.
    Compare,
    /// The cluster counts as newly selected.
    Ignore,
}

/// The manifests of one template on all its target clusters.
#[derive(Debug, PartialEq)]
pub struct RenderSnapshot {
    /// A keyed hash of the other fields.
    pub(crate) id: String,
    /// The template's key.
    pub(crate) template: ObjectKey,
    /// `None` for a target cluster that has no rendered manifest.
    pub(super) variants_by_cluster: BTreeMap<String, Option<Arc<RenderVariant>>>,
    /// The template's JSON, if known. Backfills render it for clusters that are selected later.
    pub(super) source: Option<Arc<str>>,
    /// The distinct variants. This and the next fields spare each reconcile a scan of the clusters.
    variants: Vec<Arc<RenderVariant>>,
    dependencies: Vec<ObjectKey>,
    /// A hash of the target clusters' names.
    pub(super) cluster_set_hash: u64,
}

impl RenderSnapshot {
    pub(super) fn new(
        hash_key: &hmac::Key,
        template: ObjectKey,
        variants_by_cluster: BTreeMap<String, Option<Arc<RenderVariant>>>,
    ) -> Self {
        let mut signer = hmac::Context::with_key(hash_key);
        signer.update(format_template_identity(&template).as_bytes());
        for (name, variant) in &variants_by_cluster {
            signer.update(
                format!(
                    " {name}={}",
                    variant.as_ref().map_or("", |variant| &variant.hash)
                )
                .as_bytes(),
            );
        }
        Self::from_parts(
            format_snapshot_id(signer.sign()),
            template,
            variants_by_cluster,
            None,
        )
    }

    pub(super) fn from_parts(
        id: String,
        template: ObjectKey,
        variants_by_cluster: BTreeMap<String, Option<Arc<RenderVariant>>>,
        source: Option<Arc<str>>,
    ) -> Self {
        let mut variants: Vec<_> = variants_by_cluster.values().flatten().collect();
        // Adjacent clusters usually share a variant, and this is cheaper than hashing each one.
        variants.dedup_by_key(|variant| Arc::as_ptr(variant));
        let mut visited = HashSet::new();
        variants.retain(|variant| visited.insert(variant.hash.clone()));
        let objects = variants
            .iter()
            .flat_map(|variant| &variant.dependencies)
            .map(|dependency| &dependency.object);
        let objects: BTreeSet<_> = objects.filter(|object| !object.name.is_empty()).collect();
        let mut hasher = DefaultHasher::new();
        for name in variants_by_cluster.keys() {
            name.hash(&mut hasher);
        }
        Self {
            id,
            dependencies: objects
                .into_iter()
                .map(|object| object.to_key(template.namespace()))
                .collect(),
            variants: variants.into_iter().cloned().collect(),
            cluster_set_hash: hasher.finish(),
            template,
            variants_by_cluster,
            source,
        }
    }

    /// Sets `source`, and includes it in the id.
    pub(super) fn with_source(self, hash_key: &hmac::Key, source: Option<Arc<str>>) -> Self {
        let Some(json) = &source else { return self };
        Self {
            id: format_snapshot_id(hmac::sign(
                hash_key,
                format!("{} {json}", self.id).as_bytes(),
            )),
            source,
            ..self
        }
    }

    /// A suspended cluster keeps its variant from `earlier`, so a suspension creates no revision.
    pub(super) fn from_render_groups(
        hash_key: &hmac::Key,
        context: &PlanContext,
        template: &ObjectKey,
        (groups, targets): (&[RenderGroup], &[TargetCluster]),
        earlier: Option<&Self>,
    ) -> Self {
        let cached_variants = earlier.iter().flat_map(|earlier| earlier.iter_variants());
        let cached_variants = cached_variants
            .map(|variant| (variant.hash.as_str(), variant))
            .collect();
        let total_replicas = sum_replicas(targets);
        let mut variants_by_cluster = BTreeMap::new();
        for group in groups {
            let variant = (!group.is_suspended()).then(|| {
                RenderVariant::from_render_group(
                    context,
                    group,
                    (targets, total_replicas),
                    &cached_variants,
                )
            });
            for cluster in &group.clusters {
                let variant = variant
                    .as_ref()
                    .or_else(|| earlier?.get_variant(&cluster.name));
                variants_by_cluster.insert(cluster.name.clone(), variant.cloned());
            }
        }
        Self::new(hash_key, template.clone(), variants_by_cluster)
    }

    /// Replaces each variant that differs from one of `earlier` only in its replica count, so that
    /// autoscaling creates no revision.
    pub(super) fn reuse_scaled_variants(
        mut self,
        hash_key: &hmac::Key,
        context: &PlanContext,
        earlier: &Self,
    ) -> Self {
        let hash_unscaled = |variant: &RenderVariant| {
            let manifests: Option<Vec<_>> = variant
                .manifests
                .iter()
                .map(|manifest| revise_manifest_replicas(context, manifest, 1))
                .collect();
            Some(compute_variant_hash(&manifests?, None))
        };
        let unscaled_hashes: HashMap<String, Option<String>> =
            (self.iter_variants().chain(earlier.iter_variants()))
                .map(|variant| (variant.hash.clone(), hash_unscaled(variant)))
                .collect();
        let get_unscaled_hash =
            |variant: &RenderVariant| unscaled_hashes.get(&variant.hash)?.as_ref();
        for (cluster, variant) in &mut self.variants_by_cluster {
            let Some(hash) = variant.as_deref().and_then(get_unscaled_hash) else {
                continue;
            };
            let mut candidates = earlier
                .get_variant(cluster)
                .into_iter()
                .chain(earlier.iter_variants());
            if let Some(equivalent) =
                candidates.find(|candidate| get_unscaled_hash(candidate) == Some(hash))
            {
                *variant = Some(equivalent.clone());
            }
        }
        Self::new(hash_key, self.template, self.variants_by_cluster)
    }

    /// The names of the target clusters.
    pub(crate) fn iter_cluster_names(&self) -> impl Iterator<Item = &str> {
        self.variants_by_cluster.keys().map(String::as_str)
    }

    /// The manifests for `cluster`.
    pub(crate) fn get_manifests(&self, cluster: &str) -> &[Arc<RenderedManifest>] {
        self.get_variant(cluster)
            .map_or(&[], |variant| &variant.manifests)
    }

    pub(super) fn get_variant(&self, cluster: &str) -> Option<&Arc<RenderVariant>> {
        self.variants_by_cluster.get(cluster)?.as_ref()
    }

    /// Returns a faster [`Self::get_variant`], for cluster names in ascending order.
    pub(super) fn build_variant_cursor<'a>(
        &'a self,
    ) -> impl FnMut(&str) -> Option<&'a RenderVariant> {
        let mut entries = self.variants_by_cluster.iter().peekable();
        move |cluster| {
            while entries
                .next_if(|(name, _)| name.as_str() < cluster)
                .is_some()
            {}
            entries.next_if(|(name, _)| *name == cluster)?.1.as_deref()
        }
    }

    /// Iterates over the distinct variants.
    pub(super) fn iter_variants(&self) -> impl Iterator<Item = &Arc<RenderVariant>> {
        self.variants.iter()
    }

    /// Whether any cluster has a variant.
    pub(super) fn has_variants(&self) -> bool {
        !self.variants.is_empty()
    }

    /// Whether there are variants and none has a manifest, as for a deleted template.
    pub(super) fn is_tombstone(&self) -> bool {
        self.has_variants()
            && self
                .iter_variants()
                .all(|variant| variant.manifests.is_empty())
    }

    /// Whether this is an earlier Job with the name of `latest`. Dispatching it would rerun that
    /// Job.
    pub(super) fn is_replaced_job(&self, latest: &Self) -> bool {
        let get_uid = |snapshot: &Self| {
            let object: Value = serde_json::from_str(snapshot.source.as_deref()?).ok()?;
            Some(object.get_metadata_field("uid").to_owned())
        };
        plan::is_job(&self.template)
            && self.source != latest.source
            && get_uid(self)
                .zip(get_uid(latest))
                .is_some_and(|(earlier, current)| earlier != current)
    }

    /// The objects that the manifests reference by name. May contain duplicates.
    pub(super) fn list_dependencies(&self) -> impl Iterator<Item = ObjectKey> {
        self.dependencies.iter().cloned()
    }

    /// Whether only the set of target clusters differs from `earlier`.
    pub(super) fn is_placement_only_change(
        &self,
        earlier: &Self,
        unrendered_clusters: UnrenderedClusters,
    ) -> bool {
        let is_in_earlier = |name| {
            earlier
                .variants_by_cluster
                .get(name)
                .is_some_and(|variant| {
                    variant.is_some() || unrendered_clusters == UnrenderedClusters::Compare
                })
        };
        let mut common_clusters = self
            .variants_by_cluster
            .iter()
            .filter(|(name, _)| is_in_earlier(*name))
            .peekable();
        if common_clusters.peek().is_none() {
            let earlier_hashes: HashSet<_> = earlier
                .iter_variants()
                .map(|variant| &variant.hash)
                .collect();
            let is_known = |variant: &Arc<RenderVariant>| earlier_hashes.contains(&variant.hash);
            return (self.source.is_some() && self.source == earlier.source)
                || self.iter_variants().all(is_known);
        }
        let is_unchanged = |name: &str, current: &RenderVariant| {
            earlier
                .get_variant(name)
                .is_some_and(|earlier_variant| earlier_variant.hash == current.hash)
        };
        common_clusters.all(|(name, current)| {
            current
                .as_ref()
                .is_none_or(|current| is_unchanged(name, current))
        })
    }
}

pub(super) fn format_snapshot_id(signature: hmac::Tag) -> String {
    hex::encode(&signature.as_ref()[..12])
}

/// Whether `key` names a ConfigMap or Secret, which rolls out with the workloads that reference it.
pub(crate) fn is_config_map_or_secret(key: &ObjectKey) -> bool {
    CONFIG_MAP.matches_key(key) || SECRET.matches_key(key)
}

/// Snapshots, by id.
#[derive(Default)]
pub(crate) struct SnapshotCache(pub(crate) foldhash::HashMap<String, Arc<RenderSnapshot>>);

impl SnapshotCache {
    /// Resolves `snapshot_ref`, provided that the snapshot is of the referenced template in
    /// `namespace`.
    pub(crate) fn get_by_ref(
        &self,
        snapshot_ref: &SnapshotRef,
        namespace: &str,
    ) -> Option<&Arc<RenderSnapshot>> {
        self.0.get(&snapshot_ref.snapshot).filter(|snapshot| {
            references_template(&snapshot_ref.object, namespace, &snapshot.template)
        })
    }

    /// The snapshot of `template` in `revision`.
    pub(crate) fn get_by_revision(
        &self,
        revision: Option<&RolloutRevision>,
        template: &ObjectKey,
    ) -> Option<&Arc<RenderSnapshot>> {
        let snapshot = self
            .0
            .get(&revision?.objects.find_entry(template)?.snapshot)?;
        (snapshot.template == *template).then_some(snapshot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::labels;
    use crate::api::secret::decode_secret_bytes;
    use crate::propagation::rollout::decode_snapshot;

    #[test]
    fn snapshot_id_equals_id_stored_by_release_0_1_0() {
        let fixture = include_str!(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/fixtures/0.1.0/hub.jsonl"
        ));
        let objects: Vec<Value> = fixture
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
        let identity_key = SECRET.build_key(labels::SYSTEM_NAMESPACE, labels::IDENTITY_SECRET);
        let identity = objects
            .iter()
            .find(|object| object.to_key() == identity_key)
            .unwrap();
        let hash_key = hmac::Key::new(
            hmac::HMAC_SHA256,
            &decode_secret_bytes(identity, "hashKey").unwrap(),
        );
        let secrets: Vec<&Value> = objects
            .iter()
            .filter(|object| object["type"] == labels::SNAPSHOT)
            .collect();
        assert_eq!(secrets.len(), 6);
        for secret in secrets {
            let stored = decode_snapshot([secret]).unwrap();
            let recomputed = RenderSnapshot::new(
                &hash_key,
                stored.template.clone(),
                stored.variants_by_cluster.clone(),
            )
            .with_source(&hash_key, stored.source.clone());
            assert_eq!(recomputed.id, stored.id, "{}", stored.template);
        }
    }
}
