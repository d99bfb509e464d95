//! The templates and clusters on which two revisions differ.

use std::collections::HashSet;

use crate::api::object::ObjectKey;
use crate::api::rollout::RolloutRevision;
use crate::propagation::rollout::snapshot::{RenderSnapshot, RenderVariant, SnapshotCache};

/// A template's snapshot in one revision, and its snapshot in another.
pub(super) struct SnapshotPair<'a> {
    pub(super) snapshot: &'a RenderSnapshot,
    other: Option<&'a RenderSnapshot>,
    /// Whether the template was created after the stable revision.
    is_created: bool,
}

impl<'a> SnapshotPair<'a> {
    /// The variants of `cluster`. `None` if the first revision dispatches nothing to it.
    pub(super) fn get_variants(
        &self,
        cluster: &str,
    ) -> Option<(&'a RenderVariant, Option<&'a RenderVariant>)> {
        let other = self.other.and_then(|other| other.get_variant(cluster));
        self.pair_variants(
            self.snapshot.get_variant(cluster)?,
            other.map(AsRef::as_ref),
        )
    }

    fn pair_variants(
        &self,
        variant: &'a RenderVariant,
        other: Option<&'a RenderVariant>,
    ) -> Option<(&'a RenderVariant, Option<&'a RenderVariant>)> {
        let was_never_dispatched =
            variant.manifests.is_empty() && other.is_none() && self.is_created;
        (!was_never_dispatched).then_some((variant, other))
    }
}

/// The difference of one revision from another.
pub(super) struct RevisionDiff<'a> {
    /// The templates whose snapshots differ.
    pub(super) pairs: Vec<SnapshotPair<'a>>,
    /// Sorted by name.
    unchanged_clusters: Vec<&'a str>,
}

impl<'a> RevisionDiff<'a> {
    /// `clusters` must be sorted. `scope` is the namespace of the Rollout's templates.
    pub(super) fn new(
        (revision, other): (Option<&RolloutRevision>, Option<&RolloutRevision>),
        mut clusters: Vec<&'a str>,
        (snapshot_cache, scope): (&'a SnapshotCache, &str),
        created_templates: &HashSet<ObjectKey>,
    ) -> Self {
        let entries = revision.map_or(&[][..], |revision| revision.objects.entries());
        let other_entries = other.map_or(&[][..], |other| other.objects.entries());
        let moved_entries = entries
            .iter()
            .enumerate()
            .filter(|(index, entry)| other_entries.get(*index) != Some(entry));
        let build_pair = |(_, entry): (usize, &std::sync::Arc<_>)| {
            let snapshot = snapshot_cache.get_by_ref(entry, scope)?;
            let other = snapshot_cache.get_by_revision(other, &snapshot.template);
            other
                .is_none_or(|other| other.id != snapshot.id)
                .then(|| SnapshotPair {
                    snapshot,
                    other: other.map(AsRef::as_ref),
                    is_created: created_templates.contains(&snapshot.template),
                })
        };
        let pairs: Vec<_> = moved_entries.filter_map(build_pair).collect();
        for pair in &pairs {
            let mut get_variant = pair.snapshot.build_variant_cursor();
            let mut get_other_variant = pair.other.map(RenderSnapshot::build_variant_cursor);
            clusters.retain(|cluster| {
                let other = get_other_variant
                    .as_mut()
                    .and_then(|get_variant| get_variant(cluster));
                get_variant(cluster)
                    .and_then(|variant| pair.pair_variants(variant, other))
                    .is_none_or(|(variant, other)| {
                        other.is_some_and(|other| other.hash == variant.hash)
                    })
            });
        }
        Self {
            pairs,
            unchanged_clusters: clusters,
        }
    }

    pub(super) fn is_cluster_changed(&self, cluster: &str) -> bool {
        self.unchanged_clusters.binary_search(&cluster).is_err()
    }
}
