//! Predicts the rollout waves of a diff, and whether it exceeds the removal limit.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{ChangeAction, ChangeGroup};
use crate::api::object::{ObjectKey, format_truncated_list};
use crate::api::rollout_policy::WaveSpec;
use crate::preview::MAX_LISTED_NAMES;
use crate::preview::federation::find_template;
use crate::propagation::plan;
use crate::propagation::plan::rollout_policy::CompiledRolloutPolicy;
use crate::propagation::plan::{PlanContext, PlanSet, PlannedTemplate, RenderGroup};
use crate::propagation::rollout::{
    DEFAULT_REMOVAL_LIMIT, can_be_replacement, count_planned_removals, is_config_map_or_secret,
};

/// The formatted waves of the workloads that change on the same clusters.
#[derive(Debug, PartialEq)]
pub(crate) struct WavePlan {
    /// Names the workloads and their rollout policy.
    pub(crate) heading: String,
    /// One line per wave.
    pub(crate) waves: Vec<String>,
}

/// The templates that would share one Rollout.
pub(crate) struct RolloutPreview<'a> {
    policy: &'a CompiledRolloutPolicy,
    templates: Vec<PreviewedTemplate<'a>>,
}

/// One template that a rollout policy selects.
struct PreviewedTemplate<'a> {
    template: &'a ObjectKey,
    role: TemplateRole,
    /// The clusters that the template is scheduled to, or deleted from.
    clusters: Vec<&'a str>,
    /// The subset of `clusters` on which the template or one of its ConfigMaps or Secrets changes.
    changed_clusters: Vec<&'a str>,
}

#[derive(Clone, Copy, PartialEq)]
enum TemplateRole {
    Deleted,
    /// A new template that must be healthy before a deleted one is removed.
    Replacement,
    Other,
}

impl<'a> RolloutPreview<'a> {
    fn list_templates(&self, role: TemplateRole) -> Vec<&'a ObjectKey> {
        self.templates
            .iter()
            .filter(|previewed| previewed.role == role)
            .map(|previewed| previewed.template)
            .collect()
    }
}

/// Groups the gated templates into rollouts. `changes` is the diff from `before` to `after`.
pub(crate) fn collect_rollouts<'a>(
    before: &'a PlanSet,
    after: &'a PlanSet,
    changes: &[ChangeGroup],
) -> Vec<RolloutPreview<'a>> {
    let mut changed: HashMap<&ObjectKey, BTreeSet<&str>> = HashMap::new();
    for group in changes
        .iter()
        .filter(|group| group.change.action != ChangeAction::Suspend)
        .filter(|group| !is_autoscaling(after, group))
    {
        changed
            .entry(&group.key)
            .or_default()
            .extend(group.clusters.iter().map(String::as_str));
    }
    let deleted = after.removals.iter().filter_map(|(binding, _)| {
        let template = binding.get_template_key();
        let index = before
            .templates
            .binary_search_by(|planned| planned.template.key.cmp(&template))
            .ok()?;
        plan::is_deletion_reversible(&template, &binding.spec)
            .then_some((&before.templates[index], TemplateRole::Deleted))
    });
    let present = after.templates.iter().map(|planned| {
        let is_replacement =
            planned.prior_binding.is_none() && can_be_replacement(&planned.template.key);
        (
            planned,
            if is_replacement {
                TemplateRole::Replacement
            } else {
                TemplateRole::Other
            },
        )
    });
    let mut by_scope: BTreeMap<(&ObjectKey, &str), RolloutPreview<'a>> = BTreeMap::new();
    for (planned, role) in present
        .chain(deleted)
        .filter(|(planned, _)| !planned.plan.groups.is_empty())
    {
        let Some(policy) = after
            .context
            .rollout_policies
            .find_gating_policy(planned.template.as_selector_target())
        else {
            continue;
        };
        let namespace = if policy.is_grouped_by_policy() {
            ""
        } else {
            planned.template.key.namespace()
        };
        let rollout = by_scope
            .entry((&policy.key, namespace))
            .or_insert_with(|| RolloutPreview {
                policy,
                templates: Vec::new(),
            });
        rollout.templates.push(build_previewed_template(
            &after.context,
            planned,
            role,
            &changed,
        ));
    }
    by_scope.into_values().flat_map(split_rollout).collect()
}

/// Whether `group` only sets the replica count of an autoscaled template, which starts no rollout.
fn is_autoscaling(plan_set: &PlanSet, group: &ChangeGroup) -> bool {
    let mut changed_lines =
        (group.change.lines.lines()).filter_map(|line| line.strip_prefix(['+', '-']));
    group.change.action == ChangeAction::Update
        && find_template(plan_set, &group.key).is_some_and(|planned| planned.template.is_autoscaled)
        && changed_lines.all(|line| line.trim_start().starts_with("replicas: "))
}

fn build_previewed_template<'a>(
    context: &PlanContext,
    planned: &'a PlannedTemplate,
    role: TemplateRole,
    changed: &HashMap<&ObjectKey, BTreeSet<&str>>,
) -> PreviewedTemplate<'a> {
    let template = &planned.template.key;
    let objects = planned.plan.groups.iter().flat_map(RenderGroup::manifests);
    let dependency_keys = objects
        .clone()
        .flat_map(|object| plan::list_dependencies(context, &object.parse_object()))
        .flatten();
    let dependency_keys = dependency_keys
        .map(|dependency| dependency.object.to_key(template.namespace()))
        .filter(is_config_map_or_secret);
    let keys: BTreeSet<ObjectKey> = dependency_keys
        .chain(objects.map(|manifest| manifest.key.clone()))
        .chain([template.clone()])
        .collect();
    let changes: Vec<&BTreeSet<&str>> = keys.iter().filter_map(|key| changed.get(key)).collect();
    let clusters: Vec<&str> = planned
        .plan
        .groups
        .iter()
        .flat_map(RenderGroup::iter_cluster_names)
        .collect();
    let is_changed = |cluster: &&str| changes.iter().any(|clusters| clusters.contains(*cluster));
    PreviewedTemplate {
        template,
        role,
        changed_clusters: clusters.iter().copied().filter(is_changed).collect(),
        clusters,
    }
}

/// Under the default grouping, only deleted templates and their replacements share a rollout.
fn split_rollout(rollout: RolloutPreview<'_>) -> Vec<RolloutPreview<'_>> {
    let has_rename = [TemplateRole::Deleted, TemplateRole::Replacement]
        .iter()
        .all(|role| !rollout.list_templates(*role).is_empty());
    let RolloutPreview { policy, templates } = rollout;
    let is_grouped = |previewed: &PreviewedTemplate<'_>| {
        policy.is_grouped_by_policy() || (has_rename && previewed.role != TemplateRole::Other)
    };
    let (grouped, separate): (Vec<_>, Vec<_>) = templates.into_iter().partition(is_grouped);
    let separate = separate.into_iter().map(|previewed| RolloutPreview {
        policy,
        templates: vec![previewed],
    });
    separate
        .chain([RolloutPreview {
            policy,
            templates: grouped,
        }])
        .collect()
}

/// Appends its preconditions to the reason of each gated deletion in `changes`.
pub(crate) fn annotate_deletions(rollouts: &[RolloutPreview<'_>], changes: &mut [ChangeGroup]) {
    let mut conditions = HashMap::new();
    for rollout in rollouts {
        let replacements = rollout.list_templates(TemplateRole::Replacement);
        let condition = match replacements.len() {
            0 => "; in waves".to_owned(),
            count => {
                let verb = if count == 1 { "is" } else { "are" };
                format!(
                    "; in waves, after {} {verb} healthy on the cluster",
                    format_truncated_list(replacements.iter(), MAX_LISTED_NAMES)
                )
            }
        };
        conditions.extend(
            rollout
                .list_templates(TemplateRole::Deleted)
                .into_iter()
                .map(|key| (key, condition.clone())),
        );
    }
    for group in changes
        .iter_mut()
        .filter(|group| group.change.action == ChangeAction::Delete)
    {
        group.change.reason += conditions.get(&group.key).map_or("", String::as_str);
    }
}

pub(crate) fn build_wave_plans(
    context: &PlanContext,
    rollouts: &[RolloutPreview<'_>],
) -> Vec<WavePlan> {
    let mut plans: BTreeMap<(&ObjectKey, &str, Vec<String>), Vec<String>> = BTreeMap::new();
    for RolloutPreview { policy, templates } in rollouts {
        let changed_clusters: BTreeSet<&str> = templates
            .iter()
            .flat_map(|previewed| &previewed.changed_clusters)
            .copied()
            .collect();
        if changed_clusters.is_empty() {
            continue;
        }
        let target_clusters: BTreeSet<&str> = templates
            .iter()
            .flat_map(|previewed| &previewed.clusters)
            .copied()
            .collect();
        let clusters = context
            .clusters
            .iter()
            .map(AsRef::as_ref)
            .filter(|cluster| target_clusters.contains(&*cluster.name));
        let primaries: Vec<_> = (templates.iter())
            .filter_map(|previewed| context.find_primary_cluster(previewed.template))
            .collect();
        let mut waves = policy.assign_waves(clusters);
        CompiledRolloutPolicy::defer_clusters(&mut waves, &primaries);
        let lines = waves
            .into_iter()
            .map(|(wave, names)| format_wave(wave, &names, &changed_clusters))
            .collect();
        let describe_template = |previewed: &PreviewedTemplate<'_>| match previewed.role {
            TemplateRole::Deleted => format!("the deletion of {}", previewed.template),
            TemplateRole::Replacement | TemplateRole::Other => previewed.template.to_string(),
        };
        let changed = templates
            .iter()
            .filter(|previewed| !previewed.changed_clusters.is_empty());
        let grouping = if policy.is_grouped_by_policy() {
            "together in waves"
        } else {
            "in waves"
        };
        plans
            .entry((&policy.key, grouping, lines))
            .or_default()
            .extend(changed.map(describe_template));
    }
    let build_plan =
        |((policy, grouping, waves), subjects): ((&ObjectKey, &str, _), Vec<String>)| WavePlan {
            heading: format!(
                "roll out {} {grouping}, according to {policy}",
                format_truncated_list(subjects.iter(), MAX_LISTED_NAMES)
            ),
            waves,
        };
    plans.into_iter().map(build_plan).collect()
}

fn format_wave(wave: &WaveSpec, clusters: &[&str], changed_clusters: &BTreeSet<&str>) -> String {
    let changed_names: Vec<_> = clusters
        .iter()
        .filter(|name| changed_clusters.contains(**name))
        .collect();
    if changed_names.is_empty() {
        return format!(
            "{}: {}",
            wave.name,
            if clusters.is_empty() {
                "no clusters"
            } else {
                "no change"
            }
        );
    }
    let cluster_count = clusters.len();
    let constraints = [
        wave.approval.then(|| "after approval".to_owned()),
        (!wave.windows.is_empty()).then(|| "in a maintenance window".to_owned()),
        wave.max_concurrent
            .map(|_| format!("{} at a time", wave.resolve_max_concurrent(cluster_count))),
        wave.max_failures
            .map(|_| format!("{} may fail", wave.resolve_max_failures(cluster_count))),
        wave.soak.map(|soak| format!("then a soak of {soak:#}")),
    ];
    let names = format!(
        "{}: {}",
        wave.name,
        format_truncated_list(changed_names.iter(), MAX_LISTED_NAMES)
    );
    [names]
        .into_iter()
        .chain(constraints.into_iter().flatten())
        .collect::<Vec<_>>()
        .join("; ")
}

/// Returns a note if the planned removals exceed the default `--removal-limit`.
pub(crate) fn check_removal_limit(after: &PlanSet) -> Option<String> {
    let bindings = after
        .templates
        .iter()
        .filter_map(|planned| Some((&planned.template.key, planned.plan.binding.as_ref()?)));
    let count = count_planned_removals(bindings);
    (count > DEFAULT_REMOVAL_LIMIT).then(|| {
        format!(
            "{count} removals exceed the default --removal-limit of {DEFAULT_REMOVAL_LIMIT}, \
                 and would require `pennant rollout approve --removals`"
        )
    })
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use serde_json::{Value, json};

    use crate::preview::diff::{DiffOptions, compute_diff};
    use crate::preview::{InputMode, SecretVisibility, SourceLocations};

    /// Builds `pod_count` Pods with one ConfigMap each, scheduled to `target_cluster` (eu or us).
    fn build_fleet_objects(pod_count: usize, target_cluster: &str) -> Vec<Value> {
        let build_object = |api_version: &str, kind: &str, name: &str, spec: Value| {
            let namespace = if kind == "Cluster" { "" } else { "shop" };
            let metadata = json!({"name": name, "namespace": namespace});
            json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
        };
        let policy = json!({
            "resourceSelectors": [{"apiVersion": "v1", "kind": "Pod"}],
            "propagateDeps": true,
            "placement": {"clusterAffinity": {"clusterNames": [target_cluster]}},
        });
        let mut objects = vec![build_object(
            "policy.karmada.io/v1alpha1",
            "PropagationPolicy",
            "pods",
            policy,
        )];
        objects.extend(
            ["eu", "us"].map(|name| {
                build_object("cluster.karmada.io/v1alpha1", "Cluster", name, json!({}))
            }),
        );
        for name in (0..pod_count).map(|index| format!("app-{index}")) {
            let volumes = json!([{"name": "settings", "configMap": {"name": name}}]);
            objects.push(build_object(
                "v1",
                "Pod",
                &name,
                json!({"containers": [], "volumes": volumes}),
            ));
            objects.push(build_object("v1", "ConfigMap", &name, Value::Null));
        }
        objects
    }

    #[test]
    fn diff_counts_dependencies_toward_removal_limit() {
        let options = DiffOptions {
            renderer: None,
            cluster_filter: None,
            secret_visibility: SecretVisibility::Masked,
            input_mode: InputMode::Offline,
            locations: &SourceLocations::default(),
        };
        let compute_notes = |pod_count| {
            compute_diff(
                build_fleet_objects(pod_count, "eu"),
                build_fleet_objects(pod_count, "us"),
                Timestamp::UNIX_EPOCH,
                options,
            )
            .0
            .diagnostics
            .notes
        };
        assert_eq!(compute_notes(25), [""; 0]);
        let limit_notes = compute_notes(26);
        assert!(
            matches!(&limit_notes[..], [note] if note.starts_with("52 removals exceed")),
            "{limit_notes:?}"
        );
    }
}
