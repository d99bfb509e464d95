//! The interface of templates that render to many member objects.
//!
//! An override policy that selects the template applies before the expansion, and one that selects
//! the rendered objects applies afterwards.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use indexmap::IndexMap;
use jiff::Timestamp;
use serde_json::Value;

use super::application::{ApplicationPlan, ApplicationRenderer};
use super::database::{DatabasePlan, DatabaseRenderer};
use super::render::record_outcome;
use super::render_group::get_conflict_resolution;
use super::schedule::SchedulingOutcome;
use super::{
    PlanContext, PlanGate, PlanInput, RenderGroup, RenderedManifest, SuspendReason, TemplateUsage,
};
use crate::api::application::is_application_key;
use crate::api::cluster::Cluster;
use crate::api::object::{GroupKind, ObjectExt, ObjectKey, get_api_group};
use crate::api::propagation::ConflictResolution;
use crate::api::{self, FieldError, KnownResource, budget};
use crate::application::secret_reference::reject_references;
use crate::database::render::DatabaseCatalog;
use crate::propagation::overrides::{OverriddenObject, OverrideError};

/// The kinds that have an expander.
pub(crate) const EXPANDED_KINDS: [KnownResource; 3] =
    [api::DATABASE, api::APPLICATION, api::CLUSTER_APPLICATION];
/// Further warnings about one template are dropped.
const MAX_WARNING_COUNT: usize = 1000;

/// The results of an expansion other than its manifests.
#[derive(Clone, Default)]
pub struct ExpansionPlan {
    /// The objects whose change requires a new plan.
    pub(crate) input_keys: BTreeSet<ObjectKey>,
    /// The fields that have no effect or are probably wrong.
    pub(crate) warnings: Vec<FieldError>,
    /// The next deadline at which the expansion changes without an event.
    pub(super) requeue_at: Option<Timestamp>,
    /// Empty unless the template is a database.
    pub database: DatabasePlan,
    /// Empty unless the template is an application.
    pub(crate) application: ApplicationPlan,
}

impl ExpansionPlan {
    pub(super) fn add_warning(&mut self, warning: FieldError) {
        if self.warnings.len() < MAX_WARNING_COUNT && !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    /// Drops the requests of a plan whose manifests are discarded.
    pub(super) fn clear_tasks(&mut self) {
        self.database.tasks.clear();
        self.application.tasks.clear();
    }

    /// Adds the renders that an `earlier` revision needs for a cluster that was selected later.
    pub(super) fn merge_earlier_revision(&mut self, earlier: Self) {
        self.input_keys.extend(earlier.input_keys);
        self.application.tasks.extend(earlier.application.tasks);
    }
}

/// Renders one template for all its clusters.
pub(super) trait Expander {
    /// Renders the groups of `clusters`, for which the template's own overrides produced
    /// `overridden`. It is called once for each distinct result of those overrides.
    fn render_groups(
        &mut self,
        overridden: OverriddenObject,
        clusters: Vec<Arc<Cluster>>,
        usage: &mut TemplateUsage,
    ) -> Vec<RenderGroup>;

    /// Completes the expansion. `groups` has the results of all calls of [`Self::render_groups`].
    fn finish_expansion(self: Box<Self>, groups: &mut [RenderGroup]) -> ExpansionPlan;
}

/// Returns the expander of the template's kind. `None` if the template is propagated as one object.
pub(super) fn build_expander(expansion: ExpansionInput<'_>) -> Option<Box<dyn Expander + '_>> {
    let key = &expansion.input.template.key;
    if api::DATABASE.matches_key(key) {
        Some(Box::new(DatabaseRenderer::new(expansion)))
    } else if is_application_key(key) {
        Some(Box::new(ApplicationRenderer::new(expansion)))
    } else if api::quota::FEDERATED_QUOTA.matches_key(key) {
        Some(Box::new(super::quota::QuotaExpander(expansion)))
    } else {
        None
    }
}

/// What the hub needs to know about an expander outside of a plan.
#[derive(Clone, Copy, Default)]
struct ExpanderProperties {
    input_kinds: &'static [KnownResource],
    retains_replaced_objects: bool,
}

fn get_expander_properties(template: &GroupKind) -> ExpanderProperties {
    let is_kind =
        |kind: KnownResource| template.is_group_kind(get_api_group(kind.api_version), kind.kind);
    if is_kind(api::DATABASE) {
        ExpanderProperties {
            input_kinds: &DatabaseCatalog::KINDS,
            retains_replaced_objects: false,
        }
    } else if is_kind(api::APPLICATION) || is_kind(api::CLUSTER_APPLICATION) {
        ExpanderProperties {
            input_kinds: &[
                api::SECRET,
                api::CONFIG_MAP,
                api::APPLICATION,
                api::CLUSTER_APPLICATION,
            ],
            retains_replaced_objects: true,
        }
    } else {
        ExpanderProperties::default()
    }
}

/// The kinds that must be cached before `template` is planned. Empty unless it has an expander.
pub(crate) fn get_input_kinds(template: &GroupKind) -> &'static [KnownResource] {
    get_expander_properties(template).input_kinds
}

/// Whether a rollout retains an object that `template` no longer renders until the cluster is
/// healthy on the new revision, since it may have been renamed and still serve traffic.
pub(crate) fn retains_replaced_objects(template: &ObjectKey) -> bool {
    get_expander_properties(template.group_kind()).retains_replaced_objects
}

/// The inputs of an expander, and the steps that follow the expansion for every kind.
#[derive(Clone, Copy)]
pub(super) struct ExpansionInput<'a> {
    pub(super) context: &'a PlanContext,
    pub(super) input: &'a PlanInput<'a>,
    /// The template before its overrides.
    pub(super) template: &'a Value,
    pub(super) scheduling: &'a SchedulingOutcome,
    pub(super) gate: &'a dyn PlanGate,
}

impl ExpansionInput<'_> {
    /// Partitions `clusters` by their override outcome for each of `objects`. The outcomes are not
    /// retained, since there can be one for every object and cluster.
    pub(super) fn partition_clusters<'o>(
        &self,
        objects: impl IntoIterator<Item = &'o Value>,
        clusters: Vec<Arc<Cluster>>,
        usage: &mut TemplateUsage,
    ) -> Vec<Vec<Arc<Cluster>>> {
        let targets: Vec<&Cluster> = clusters.iter().map(Arc::as_ref).collect();
        let mut partition_ids = vec![0; clusters.len()];
        let mut next_id = 0;
        for object in (objects.into_iter()).filter(|object| self.has_overrides(object)) {
            let _budget = budget::fork_render();
            let policies = &self.context.override_policies;
            policies.visit_outcomes(object, &targets, |outcome| {
                let target = object.as_selector_target();
                record_outcome(usage, self.context, target, &targets, &outcome);
                let mut new_ids = HashMap::new();
                for index in outcome.cluster_indices {
                    partition_ids[index] =
                        *new_ids.entry(partition_ids[index]).or_insert_with(|| {
                            next_id += 1;
                            next_id
                        });
                }
            });
        }
        let mut partitions: IndexMap<usize, Vec<_>> = IndexMap::new();
        for (id, cluster) in partition_ids.into_iter().zip(clusters) {
            partitions.entry(id).or_default().push(cluster);
        }
        partitions.into_values().collect()
    }

    pub(super) fn has_overrides(&self, object: &Value) -> bool {
        let policies = &self.context.override_policies;
        !policies
            .list_candidates(object.as_selector_target())
            .is_empty()
    }

    /// `None` if no override policy selects `object`. `usage` is set unless it has the outcome.
    pub(super) fn apply_overrides(
        &self,
        object: &Value,
        cluster: &Cluster,
        mut usage: Option<&mut TemplateUsage>,
    ) -> Result<Option<OverriddenObject>, OverrideError> {
        let mut result = None;
        if self.has_overrides(object) {
            let policies = &self.context.override_policies;
            policies.visit_outcomes(object, &[cluster], |outcome| {
                if let Some(usage) = &mut usage {
                    let target = object.as_selector_target();
                    record_outcome(usage, self.context, target, &[cluster], &outcome);
                }
                result = Some(outcome.result);
            });
        }
        result.transpose()
    }

    pub(super) fn render_manifest(
        &self,
        object: &Value,
    ) -> Result<RenderedManifest, SuspendReason> {
        reject_references(object).map_err(SuspendReason::from_error)?;
        RenderedManifest::from_render(object, self.get_conflict_resolution(), None)
            .map_err(|error| SuspendReason::from_error(format!("{}: {error}", object.to_key())))
    }

    pub(super) fn get_conflict_resolution(&self) -> ConflictResolution {
        let policy = self.scheduling.policy.as_ref();
        let policy_default = policy.map(|policy| policy.spec.conflict_resolution);
        get_conflict_resolution(self.template, policy_default.unwrap_or_default())
    }
}
