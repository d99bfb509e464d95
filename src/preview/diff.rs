//! Computes the changes on each member cluster between two sets of hub objects.

mod body;
mod database;
mod report;
mod revisions;
mod waves;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use jiff::Timestamp;
use rayon::prelude::*;
use serde_json::Value;

pub(crate) use self::body::{format_object_diff, mask_object};
pub(crate) use self::report::{build_diff_view, format_diff_markdown, format_diff_text};
pub(crate) use self::revisions::diff_revisions;
pub(crate) use self::waves::WavePlan;
use super::federation::changes::diff_derived_services;
use super::federation::{apply_rebalancers, plan_with_autoscalers};
use super::render::explain_unscheduled_template;
use super::{
    InputMode, PreviewDiagnostics, SecretVisibility, SourceLocations, list_cluster_names,
    matches_cluster_filter,
};
use crate::api;
use crate::api::binding::{
    self, BindingSpec, RemovalAction, RemovalDecision, RemovalReason, ResourceBinding,
};
use crate::api::object::{ObjectExt, ObjectKey};
use crate::application::ApplicationRenderer;
use crate::propagation::plan::{
    PlanObjects, PlanSet, PlannedTemplate, PropagationPlan, RenderGroup, RenderOutcome,
    RenderedManifest,
};

/// The options of [`compute_diff`].
#[derive(Clone, Copy)]
pub(crate) struct DiffOptions<'a> {
    /// Restricts the diff to this cluster.
    pub(crate) cluster_filter: Option<&'a str>,
    pub(crate) secret_visibility: SecretVisibility,
    pub(crate) input_mode: InputMode,
    /// The source locations of the new objects.
    pub(crate) locations: &'a SourceLocations,
    pub(crate) renderer: Option<ApplicationRenderer>,
}

/// The changes on all member clusters.
pub(crate) struct FleetDiff {
    /// Sorted by object key.
    pub(crate) changes: Vec<ChangeGroup>,
    /// The sorted names of the clusters in either set.
    pub(crate) clusters: Vec<String>,
    /// The rollout waves of the changes that a rollout policy gates.
    pub(crate) waves: Vec<WavePlan>,
    /// The diagnostics that the new objects introduce.
    pub(crate) diagnostics: PreviewDiagnostics,
}

/// A change to one object that is equal on several clusters.
#[derive(Debug, PartialEq)]
pub(crate) struct ChangeGroup {
    pub(crate) key: ObjectKey,
    pub(crate) change: ObjectChange,
    /// Sorted cluster names.
    pub(crate) clusters: Vec<String>,
}

/// The change to one object on one cluster.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ObjectChange {
    pub(crate) action: ChangeAction,
    /// The cause of `action`. May be empty.
    pub(crate) reason: String,
    /// The YAML diff. Each line starts with `+`, `-` or a space.
    pub(crate) lines: String,
}

/// The kind of an [`ObjectChange`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum ChangeAction {
    Create,
    Update,
    Delete,
    /// The object stays on the cluster but is no longer managed.
    Orphan,
    /// The object keeps its current version: updates are not applied.
    Suspend,
}

/// Plans `before` to convergence, then plans `after` starting from the resulting bindings, and
/// compares the two. Also returns the plans of `after`.
pub(crate) fn compute_diff(
    before: impl Into<PlanObjects>,
    mut after: Vec<Value>,
    now: Timestamp,
    options: DiffOptions<'_>,
) -> (FleetDiff, PlanSet) {
    let old = plan_with_autoscalers(before, now, options.renderer);
    after.retain(|object| !binding::is_binding_key(&object.to_key()));
    let old_plans = index_plans(&old);
    database::append_deleted_databases(&old, &mut after, now);
    let bindings = (old_plans.iter())
        .filter_map(|(key, (plan, _))| Some(build_converged_binding(key, plan.binding.as_ref()?)));
    let mut after = PlanObjects {
        objects: after,
        bindings: bindings.collect(),
    };
    apply_rebalancers(&old, &mut after, now);
    let new = plan_with_autoscalers(after, now, options.renderer);
    let new_plans = index_plans(&new);

    let pairs: Vec<_> = new_plans
        .iter()
        .map(|(key, new)| (key, old_plans.get(key), new))
        .collect();
    let compute_changes = |&(key, old_plan, (new_plan, _)): &(
        &ObjectKey,
        Option<&PlanWithTemplate<'_>>,
        &PlanWithTemplate<'_>,
    )| {
        PlanPair {
            key,
            old: old_plan.map(|(plan, _)| *plan),
            new: new_plan,
            new_plan_set: &new,
            options,
        }
        .compute_changes()
    };
    let mut changes: Vec<ChangeGroup> = pairs
        .par_iter()
        .with_min_len(16)
        .flat_map_iter(compute_changes)
        .collect();
    changes.extend(diff_derived_services([&old, &new], options));
    changes.sort_by(|a, b| {
        (&a.key, a.change.action, &a.clusters).cmp(&(&b.key, b.change.action, &b.clusters))
    });

    let clusters = old
        .context
        .clusters
        .iter()
        .chain(&new.context.clusters)
        .map(|cluster| cluster.name.clone());
    let clusters = Vec::from_iter(clusters.collect::<BTreeSet<_>>());
    let mut diagnostics = collect_new_diagnostics(&old, &old_plans, &new, options);
    diagnostics.notes.extend(waves::check_removal_limit(&new));
    let rollouts = waves::collect_rollouts(&old, &new, &changes);
    waves::annotate_deletions(&rollouts, &mut changes);
    // The changes on a single cluster do not determine the waves.
    let waves = if options.cluster_filter.is_none() {
        waves::build_wave_plans(&new.context, &rollouts)
    } else {
        Vec::new()
    };
    let diff = FleetDiff {
        changes,
        clusters,
        waves,
        diagnostics,
    };
    (diff, new)
}

/// A plan and its template, which is `None` if the template is deleted.
type PlanWithTemplate<'a> = (&'a PropagationPlan, Option<&'a PlannedTemplate>);

fn index_plans(plan_set: &PlanSet) -> HashMap<ObjectKey, PlanWithTemplate<'_>> {
    let present = plan_set
        .templates
        .iter()
        .map(|planned| (planned.template.key.clone(), (&planned.plan, Some(planned))));
    present
        .chain(
            plan_set
                .removals
                .iter()
                .map(|(binding, plan)| (binding.get_template_key(), (plan, None))),
        )
        .collect()
}

/// Builds the binding of `template` as it is after its pending deletions have completed.
fn build_converged_binding(template: &ObjectKey, spec: &BindingSpec) -> ResourceBinding {
    let mut spec = spec.clone();
    spec.pending_removals.retain(|removal| {
        matches!(
            removal.decision.action,
            RemovalAction::Keep | RemovalAction::Drain
        )
    });
    let mut converged = ResourceBinding {
        spec,
        ..ResourceBinding::default()
    };
    [converged.metadata.name, _] = binding::compute_binding_names(template);
    converged.metadata.namespace = template.namespace().to_owned();
    converged
}

/// Collects the diagnostics of `new` that `old` does not have, or that apply to an edited
/// template.
fn collect_new_diagnostics(
    old: &PlanSet,
    old_plans: &HashMap<ObjectKey, PlanWithTemplate<'_>>,
    new: &PlanSet,
    options: DiffOptions<'_>,
) -> PreviewDiagnostics {
    let DiffOptions {
        locations,
        cluster_filter,
        input_mode,
        ..
    } = options;
    let already_invalid: Vec<_> = super::list_invalid_objects(old).collect();
    let errors: Vec<_> = super::list_invalid_objects(new)
        .filter(|invalid| !already_invalid.contains(invalid))
        .flat_map(|(key, invalid)| locations.format_validation_errors(key, &invalid))
        .collect();
    let mut diagnostics = PreviewDiagnostics {
        errors,
        notes: Vec::new(),
    };
    if !diagnostics.errors.is_empty() {
        return diagnostics;
    }
    for planned in &new.templates {
        let key = &planned.template.key;
        let previous = old_plans.get(key).and_then(|(_, previous)| *previous);
        let unedited =
            previous.filter(|previous| previous.template.has_same_content(&planned.template));
        for group in planned
            .plan
            .groups
            .iter()
            .filter(|group| group.get_error_message().is_some())
        {
            let mut clusters = list_cluster_names(group, cluster_filter);
            clusters.retain(|name| {
                unedited.and_then(|previous| previous.plan.find_group(name)?.get_error_message())
                    != group.get_error_message()
            });
            diagnostics.errors.extend(
                locations
                    .format_render_error(key, group, &clusters, input_mode)
                    .filter(|_| !clusters.is_empty()),
            );
        }
        if let Some(previous) = previous {
            diagnostics
                .errors
                .extend(database::find_forbidden_updates(previous, planned, options));
        }
        let is_new = |reason: &String| {
            unedited.is_none_or(|previous| {
                explain_unscheduled_template(previous).as_ref() != Some(reason)
            })
        };
        diagnostics.notes.extend(
            explain_unscheduled_template(planned)
                .filter(is_new)
                .map(|reason| locations.prefix_location(key, "", reason)),
        );
    }
    diagnostics
}

/// The old and new plans of one template.
struct PlanPair<'a> {
    key: &'a ObjectKey,
    old: Option<&'a PropagationPlan>,
    new: &'a PropagationPlan,
    new_plan_set: &'a PlanSet,
    options: DiffOptions<'a>,
}

type ClustersByChange<'a> = BTreeMap<(ObjectKey, ObjectChange), Vec<&'a str>>;

impl<'a> PlanPair<'a> {
    fn compute_changes(&self) -> Vec<ChangeGroup> {
        let mut changes = ClustersByChange::new();
        self.collect_writes(&mut changes);
        self.collect_removals(&mut changes);
        let build_group =
            |((key, change), mut clusters): ((ObjectKey, ObjectChange), Vec<&str>)| {
                clusters.sort_unstable();
                ChangeGroup {
                    key,
                    change,
                    clusters: clusters.into_iter().map(str::to_owned).collect(),
                }
            };
        changes.into_iter().map(build_group).collect()
    }

    /// Compares each distinct pair of render groups once, rather than once per cluster.
    fn collect_writes(&self, changes: &mut ClustersByChange<'a>) {
        let old_groups = self.old.map_or(&[][..], |plan| &plan.groups);
        let mut old_index_by_cluster = HashMap::new();
        for (index, group) in old_groups.iter().enumerate() {
            old_index_by_cluster.extend(
                list_cluster_names(group, self.options.cluster_filter)
                    .into_iter()
                    .map(|name| (name, index)),
            );
        }
        for group in &self.new.groups {
            let mut clusters_by_old_index: BTreeMap<Option<usize>, Vec<&str>> = BTreeMap::new();
            for name in list_cluster_names(group, self.options.cluster_filter) {
                clusters_by_old_index
                    .entry(old_index_by_cluster.get(name).copied())
                    .or_default()
                    .push(name);
            }
            for (index, clusters) in clusters_by_old_index {
                for change in self.compare_groups(index.map(|index| &old_groups[index]), group) {
                    changes.entry(change).or_default().extend(&clusters);
                }
            }
        }
    }

    fn compare_groups(
        &self,
        old: Option<&RenderGroup>,
        new: &RenderGroup,
    ) -> Vec<(ObjectKey, ObjectChange)> {
        let old_manifests = old.map_or(&[][..], RenderGroup::manifests);
        if let RenderOutcome::Suspended(suspension) = &new.outcome {
            return old_manifests
                .iter()
                .map(|object| {
                    (
                        object.key.clone(),
                        ObjectChange::new(ChangeAction::Suspend, &suspension.message),
                    )
                })
                .collect();
        }
        let was_suspended = old.is_some_and(RenderGroup::is_suspended);
        let compute_write = |object: &RenderedManifest| {
            let previous = old_manifests
                .iter()
                .find(|previous| previous.key == object.key);
            let change = match previous {
                Some(previous) if previous.json == object.json => return None,
                Some(_) => ObjectChange::new(ChangeAction::Update, ""),
                None if was_suspended => ObjectChange::new(
                    ChangeAction::Update,
                    "updates were suspended, so the previous manifest is unknown",
                ),
                None => ObjectChange::new(ChangeAction::Create, ""),
            };
            let lines = body::format_object_diff(
                previous.map(|previous| previous.parse_object()),
                object.parse_object(),
                self.options.secret_visibility,
            );
            Some((object.key.clone(), ObjectChange { lines, ..change }))
        };
        new.manifests()
            .iter()
            .filter_map(|object| compute_write(object))
            .collect()
    }

    fn collect_removals(&self, changes: &mut ClustersByChange<'a>) {
        let old = self.old.and_then(|plan| plan.binding.as_ref());
        let new = self.new.binding.as_ref();
        let iter_removals = |spec: Option<&'a BindingSpec>| {
            spec.into_iter()
                .flat_map(|spec| &spec.pending_removals)
                .flat_map(|removal| {
                    let iter_objects = move |name: &'a String| {
                        removal
                            .objects
                            .iter()
                            .map(move |object| (name, object, &removal.decision))
                    };
                    removal.clusters.iter().flat_map(iter_objects)
                })
        };
        let existing_removals: HashSet<_> = iter_removals(old)
            .map(|(name, object, decision)| {
                (
                    name,
                    &object.kind,
                    &object.name,
                    describe_removal(decision).action,
                )
            })
            .collect();
        let mut add_change = |name: &'a str, key: ObjectKey, change: ObjectChange| {
            if matches_cluster_filter(name, self.options.cluster_filter) {
                changes.entry((key, change)).or_default().push(name);
            }
        };
        for (name, object, decision) in iter_removals(new) {
            let mut change = describe_removal(decision);
            if decision.reason == RemovalReason::Terminated
                && change.action == ChangeAction::Delete
                && object.kind == api::SECRET.kind
            {
                change.reason += ", unless the member retains a volume or a backup";
            }
            if self.new.is_suspended_on(name) && change.action == ChangeAction::Delete {
                change.reason += ", after the suspension ends";
            }
            if !existing_removals.contains(&(name, &object.kind, &object.name, change.action)) {
                add_change(name, object.to_key(self.key.namespace()), change);
            }
        }
        let Some(old) = old else { return };
        for name in old
            .list_target_clusters()
            .into_iter()
            .filter(|name| self.new_plan_set.context.get_cluster(name).is_none())
        {
            for object in old.list_objects_on_cluster(name) {
                add_change(
                    name,
                    object.to_key(self.key.namespace()),
                    ObjectChange::new(ChangeAction::Orphan, "the cluster is unjoined"),
                );
            }
        }
    }
}

impl ObjectChange {
    /// Creates a change with an empty YAML diff.
    pub(crate) fn new(action: ChangeAction, reason: &str) -> Self {
        Self {
            action,
            reason: reason.to_owned(),
            lines: String::new(),
        }
    }
}

fn describe_removal(decision: &RemovalDecision) -> ObjectChange {
    let cause = match decision.reason {
        RemovalReason::TemplateDeleted => "the template is deleted",
        RemovalReason::CrdDeleted => "the CustomResourceDefinition is deleted",
        RemovalReason::Descheduled => "the placement no longer selects the cluster",
        RemovalReason::PolicyDeleted => "the propagation policy is deleted",
        RemovalReason::ForeignBinding => "the binding was written by another hub",
        RemovalReason::NoLongerRequired => "no object on the cluster depends on this object",
        RemovalReason::Omitted => "an omit rule matches the cluster",
        RemovalReason::NoLongerRendered => "the template no longer renders this object",
        RemovalReason::Tainted => "a cluster taint evicts the object",
        RemovalReason::Unhealthy => "the object is unhealthy",
        RemovalReason::Terminated => "the database is deleted",
        RemovalReason::RolledBack => "the revision that created the object was rolled back",
    };
    match decision.action {
        RemovalAction::Delete
        | RemovalAction::Wait
        | RemovalAction::Evaluating
        | RemovalAction::AwaitingApproval => ObjectChange::new(ChangeAction::Delete, cause),
        RemovalAction::Drain => ObjectChange::new(
            ChangeAction::Delete,
            &format!("{cause}; deletion is deferred until the replacement is ready"),
        ),
        RemovalAction::Release => ObjectChange::new(
            ChangeAction::Orphan,
            &format!("{cause}; the hub's ownership label and annotations are removed"),
        ),
        RemovalAction::Keep => ObjectChange::new(ChangeAction::Orphan, cause),
    }
}
