//! `pennant drain`: previews the evictions, adds a NoExecute taint, and waits for completion.

use std::time::Duration;

use anyhow::ensure;
use serde_json::json;

use super::taint::{self, TaintChange, TaintConflictPolicy};
use super::{placement_diff, wait};
use crate::api::binding::{BindingSpec, RemovalAction};
use crate::api::cluster::{Taint, TaintEffect};
use crate::api::labels;
use crate::api::object::{ObjectExt, ObjectKey, format_truncated_list};
use crate::cli::clients::get_cluster;
use crate::cli::connection::ConnectionArgs;
use crate::cli::preview::live::{NamespaceScope, read_plan_inputs};
use crate::cli::write_stdout;
use crate::preview::application::plan_with_renderer;
use crate::preview::{list_decode_errors, list_undecodable_bindings};
use crate::propagation::plan::{DrainBlocker, DrainBlockerIndex, PlanSet, PlannedTemplate, is_job};
use crate::propagation::scheduler;
use crate::runtime::client::WriteMode;
use crate::runtime::duration::parse_duration;
use crate::runtime::stderr::print_stderr;

#[derive(clap::Args)]
pub(crate) struct DrainArgs {
    /// The member to drain
    #[arg(value_name = "CLUSTER")]
    name: String,
    /// Show the evictions without changing anything
    #[arg(long)]
    dry_run: bool,
    /// Drain even if some objects cannot be evicted
    #[arg(long)]
    force: bool,
    /// The timeout for the evictions
    #[arg(long, default_value = "10m", value_name = "DURATION", value_parser = parse_duration)]
    timeout: Duration,
}

/// The effect of a drain on one template's objects on the member.
enum DrainOutcome {
    /// Evicted at the described time.
    Evicted(&'static str),
    /// Retained intentionally, because of the template's policy or kind.
    Retained(&'static str),
    NotEvictable(String),
    /// Retained because this workload of the same policy cannot be evicted.
    BlockedBy(ObjectKey),
}

impl DrainOutcome {
    fn format_note(&self) -> String {
        match self {
            Self::Evicted(timing) => format!("evicted {timing}"),
            Self::Retained(reason) => format!("retained: {reason}"),
            Self::NotEvictable(reason) => format!("cannot be evicted: {reason}"),
            Self::BlockedBy(workload) => {
                format!("retained: {workload} of the same policy cannot be evicted")
            }
        }
    }
}

fn build_drain_taint() -> Taint {
    Taint::new(labels::DRAINED_TAINT, TaintEffect::NoExecute)
}

pub(crate) async fn run_drain(
    DrainArgs {
        name,
        dry_run,
        force,
        timeout,
    }: DrainArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let hub = connection_args.build_client().await?;
    let changes = [TaintChange::Add {
        taint: build_drain_taint(),
        on_existing: TaintConflictPolicy::Overwrite,
    }];
    let mut cluster = get_cluster(&hub, &name).await?;
    if let Some(taints) = taint::compute_taints(&cluster, &changes)? {
        cluster["spec"]["taints"] = json!(taints);
    }
    let mut inputs = read_plan_inputs(&hub, &NamespaceScope::All, &[]).await?;
    let key = cluster.to_key();
    inputs.objects.retain(|object| object.to_key() != key);
    inputs.objects.push(cluster);
    let plan_set = plan_with_renderer(inputs, jiff::Timestamp::now(), None);
    let clusters = &plan_set.context.clusters;
    ensure!(
        scheduler::is_majority_ready(clusters),
        "cannot drain {name}: eviction is disabled while {} of {} clusters are not ready",
        clusters
            .iter()
            .filter(|cluster| cluster.is_not_ready())
            .count(),
        clusters.len()
    );

    let outcomes = predict_drain_outcomes(&plan_set, &name);
    if !outcomes.is_empty() {
        write_stdout(placement_diff::format_placement_diff(
            outcomes
                .iter()
                .map(|(entry, outcome)| (*entry, outcome.format_note())),
        ))?;
    }
    // An undecodable binding can have objects on any member.
    let mut unevictable = Vec::new();
    for (key, message) in list_undecodable_bindings(&plan_set, |_| true) {
        print_stderr!("warning: {message}; its objects cannot be evicted");
        unevictable.push(key);
    }
    if dry_run {
        return write_stdout(format!("cluster/{name} drained (dry run)\n"));
    }
    unevictable.extend(
        outcomes
            .iter()
            .filter(|(_, outcome)| matches!(outcome, DrainOutcome::NotEvictable(_)))
            .map(|(entry, _)| entry.template.key.clone()),
    );
    ensure!(
        force || unevictable.is_empty(),
        "{} cannot be evicted from {name}, so nothing was changed; pass --force to evict the \
         other objects",
        format_truncated_list(unevictable.iter(), 3)
    );
    taint::patch_taints(&hub, &name, &changes, WriteMode::Persist).await?;
    print_stderr!(
        "added the taint {} to {name}; `pennant uncordon {name}` removes it",
        labels::DRAINED_TAINT
    );
    wait::wait_until_unblocked(&hub, &NamespaceScope::All, timeout, |plan_set| {
        let evicted = predict_drain_outcomes(plan_set, &name)
            .into_iter()
            .filter(|(_, outcome)| matches!(outcome, DrainOutcome::Evicted(_)));
        // An unreachable member cannot confirm deletions; the hub performs them when it reconnects.
        let is_not_ready = plan_set
            .context
            .get_cluster(&name)
            .is_some_and(|cluster| cluster.is_not_ready());
        let awaited = evicted.filter(|(entry, _)| {
            !is_not_ready
                || entry
                    .prior_binding
                    .iter()
                    .any(|prior| is_removal_undecided(&prior.spec, &name))
        });
        let describe_pending = |(entry, outcome): (&PlannedTemplate, DrainOutcome)| {
            let status_message = entry
                .prior_binding
                .as_ref()
                .and_then(|binding| binding.status.get_by_cluster(&name))
                .map(|group| &group.message);
            let status_message = status_message
                .filter(|message| !message.is_empty())
                .cloned();
            (
                entry.template.key.clone(),
                status_message.unwrap_or_else(|| format!("to be {}", outcome.format_note())),
            )
        };
        awaited.map(describe_pending).collect()
    })
    .await?;
    write_stdout(format!("cluster/{name} drained\n"))
}

fn iter_removal_actions<'a>(
    spec: &'a BindingSpec,
    cluster: &'a str,
) -> impl Iterator<Item = RemovalAction> + 'a {
    let cluster_removals = spec
        .pending_removals
        .iter()
        .filter(move |removal| removal.clusters.iter().any(|name| name == cluster));
    cluster_removals.map(|removal| removal.decision.action)
}

/// Returns whether `cluster` is still a target, or has a removal whose action is not yet Delete.
fn is_removal_undecided(spec: &BindingSpec, cluster: &str) -> bool {
    spec.clusters.iter().any(|target| target.name == cluster)
        || iter_removal_actions(spec, cluster).any(|action| action != RemovalAction::Delete)
}

/// Predicts the outcome for each template on `cluster`, except automatically propagated Namespaces.
fn predict_drain_outcomes<'a>(
    plan_set: &'a PlanSet,
    cluster: &str,
) -> Vec<(&'a PlannedTemplate, DrainOutcome)> {
    let is_on_cluster = |entry: &&PlannedTemplate| {
        !entry.template.is_auto_propagated()
            && entry
                .prior_binding
                .as_ref()
                .is_some_and(|binding| !binding.list_managed_objects(cluster).is_empty())
    };
    let Some(mut blockers) = plan_set
        .context
        .get_cluster(cluster)
        .map(|cluster| DrainBlockerIndex::new(cluster))
    else {
        return Vec::new();
    };
    // Replacements are assumed to become healthy, so only unevictable workloads block others.
    for entry in plan_set
        .templates
        .iter()
        .filter(|entry| !entry.template.is_finished_job)
    {
        if let Some(spec) = &entry.plan.binding {
            blockers.add_workload(&entry.template.key, spec, || true);
        }
    }
    for (binding, _) in &plan_set.removals {
        blockers.add_workload(&binding.get_template_key(), &binding.spec, || true);
    }
    plan_set
        .templates
        .iter()
        .filter(is_on_cluster)
        .map(|entry| match list_decode_errors(plan_set, entry).pop() {
            Some(error) => (entry, DrainOutcome::NotEvictable(error)),
            None => (entry, predict_drain_outcome(entry, cluster, &blockers)),
        })
        .collect()
}

fn predict_drain_outcome(
    PlannedTemplate { template, plan, .. }: &PlannedTemplate,
    cluster: &str,
    blockers: &DrainBlockerIndex<'_>,
) -> DrainOutcome {
    let empty_spec = BindingSpec::default();
    let planned_spec = plan.binding.as_ref().unwrap_or(&empty_spec);
    if plan.is_suspended_on(cluster) {
        return DrainOutcome::NotEvictable(
            "the policy suspends dispatching to this cluster".to_owned(),
        );
    }
    if planned_spec.list_target_clusters().contains(&cluster) {
        let tolerations = plan
            .policy
            .as_ref()
            .map_or(&[][..], |policy| &policy.spec.placement.cluster_tolerations);
        return match scheduler::get_toleration_seconds(tolerations, &build_drain_taint()) {
            _ if planned_spec
                .clusters
                .iter()
                .all(|target| target.name != cluster) =>
            {
                DrainOutcome::Retained(
                    "the object is a dependency of another object on the cluster",
                )
            }
            _ if template.is_finished_job => DrainOutcome::Retained("the Job has finished"),
            None => DrainOutcome::Retained("the policy tolerates the taint"),
            _ if is_job(&template.key) && !plan.scheduled.message.is_empty() => {
                DrainOutcome::NotEvictable(plan.scheduled.message.clone())
            }
            _ if !plan.scheduled.is_true() => {
                DrainOutcome::NotEvictable(plan.scheduled.message.clone())
            }
            _ if plan.requeue_at.is_some() => {
                DrainOutcome::Evicted("when tolerationSeconds expires")
            }
            _ => DrainOutcome::NotEvictable("no other cluster is feasible".to_owned()),
        };
    }
    match iter_removal_actions(planned_spec, cluster).min() {
        Some(RemovalAction::Drain) => match blockers.find_blocker(&template.key, planned_spec) {
            Some(DrainBlocker::Unreplaced(workload)) => DrainOutcome::BlockedBy(workload.clone()),
            Some(DrainBlocker::Present(_)) => {
                DrainOutcome::Evicted("after the workloads of its policy")
            }
            None => DrainOutcome::Evicted("once the object is healthy on the other clusters"),
        },
        Some(RemovalAction::Keep | RemovalAction::Release) => {
            DrainOutcome::Retained("orphaned until `pennant prune`")
        }
        _ if planned_spec.policy.is_none() => DrainOutcome::Evicted("after its dependents"),
        _ => DrainOutcome::Evicted("immediately"),
    }
}
