//! `pennant wait`.
//!
//! A template's generation does not change when an override is edited. This command therefore plans
//! the hub's objects itself, and waits until each binding reports the planned revision.

mod inputs;

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{bail, ensure};
use serde_json::Value;
use tokio::time::Instant;

use self::inputs::CurrentVersions;
use super::selection::TemplateSelection;
use crate::api;
use crate::api::binding::{ResourceBinding, SyncState};
use crate::api::condition;
use crate::api::object::{ObjectExt, ObjectKey, escape_control_chars, format_truncated_list};
use crate::application::bundle::BUNDLE_LABEL;
use crate::cli::connection::ConnectionArgs;
use crate::cli::input::ManifestArgs;
use crate::cli::preview::inputs::load_local_documents;
use crate::cli::preview::live::{self, NamespaceScope};
use crate::cli::write_stdout;
use crate::preview::{is_selected_and_undecodable, list_decode_errors, list_undecodable_bindings};
use crate::propagation::plan::{
    ExclusionReason, PlanContext, PlanSet, PlannedTemplate, UnclaimedReason, has_keyed_revision,
};
use crate::runtime::client;
use crate::runtime::client::Client;
use crate::runtime::duration::parse_duration;
use crate::runtime::progress::Progress;
use crate::runtime::stderr::print_stderr;

/// The poll interval for a small hub. Early polls are more frequent, and slow ones less.
const BASE_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The timeout of the last poll, which runs after `--timeout` has expired.
const FINAL_POLL_TIMEOUT: Duration = Duration::from_secs(15);
/// The maximum number of objects listed in a timeout error.
const MAX_REPORTED_OBJECTS: usize = 20;

#[derive(clap::Args)]
pub(crate) struct WaitArgs {
    /// KIND, KIND NAME... or KIND/NAME... [default: all propagated objects]
    #[arg(value_name = "OBJECT", conflicts_with_all = ["files", "kustomization"])]
    objects: Vec<String>,
    #[command(flatten)]
    input: ManifestArgs,
    /// The condition to wait for
    #[arg(long = "for", value_enum, default_value_t = WaitCondition::Healthy)]
    goal: WaitCondition,
    /// The maximum time to wait
    #[arg(long, default_value = "5m", value_name = "DURATION", value_parser = parse_duration)]
    timeout: Duration,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum WaitCondition {
    /// Every member object matches its rendered manifest
    Applied,
    /// Every member object matches its rendered manifest and is healthy
    Healthy,
    /// The object is deleted from the hub and from the members
    #[value(alias = "delete")]
    Deleted,
}

pub(crate) async fn run_wait(
    args: WaitArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let hub = connection_args.build_client().await?;
    let selection = if args.input.is_empty() {
        TemplateSelection::from_arguments(&args.objects, connection_args, &hub).await?
    } else {
        let mut local_args = connection_args.clone();
        local_args.namespace = Some(hub.default_namespace().to_owned());
        let documents = load_local_documents(&args.input, &local_args)?;
        let objects = documents.iter().map(|document| &document.object);
        let templates: Vec<ObjectKey> = objects
            .filter(|object| should_wait_for_object(object))
            .map(ObjectExt::to_key)
            .collect();
        ensure!(
            !templates.is_empty(),
            "the files contain no templates; omit -f and -k to wait for all propagated objects"
        );
        TemplateSelection::from_keys(templates)
    };
    let mut object_count = 0;
    let mut exclusions = Vec::new();
    let named_keys = selection.list_named_keys();
    let mut scope = selection.to_namespace_scope();
    if let NamespaceScope::All = scope {
        scope = live::narrow_scope_for_tenant(&hub, scope, hub.default_namespace()).await;
    }
    let outcome = poll_plans(
        &hub,
        &scope,
        &named_keys,
        args.timeout,
        async |mut plan_set| {
            let is_selected = |key: &ObjectKey| {
                args.goal != WaitCondition::Deleted && selection.contains_template(key)
            };
            let versions = CurrentVersions::read_from_hub(&hub, &mut plan_set, is_selected).await?;
            let plan_set = &plan_set;
            let results = evaluate_templates(plan_set, &versions, &selection, args.goal);
            object_count = results.len();
            if named_keys.is_empty() && args.goal != WaitCondition::Deleted {
                exclusions = plan_set.list_exclusions(|key| selection.contains_template(key));
            }
            let blockers = results
                .into_iter()
                .filter_map(|(key, blocker)| Some((key, blocker?)));
            Ok(
                list_undecodable_bindings(plan_set, |key| selection.may_contain_binding(key))
                    .chain(blockers)
                    .collect(),
            )
        },
    )
    .await;
    for note in &exclusions {
        print_stderr!("note: {note}");
    }
    outcome?;
    write_stdout(match (args.goal, object_count) {
        (WaitCondition::Deleted, _) => "the member objects are deleted\n".to_owned(),
        (_, 0) => bail!("no propagated object matches the selection"),
        (goal, object_count) => {
            let subject = if object_count == 1 {
                "1 object is".to_owned()
            } else {
                format!("{object_count} objects are")
            };
            format!(
                "{subject} {} on every target\n",
                if goal == WaitCondition::Healthy {
                    "healthy"
                } else {
                    "applied"
                }
            )
        }
    })
}

/// Returns false for an `object` that is never propagated, for which the wait could not end.
fn should_wait_for_object(object: &Value) -> bool {
    match ExclusionReason::from_object(object) {
        Some(ExclusionReason::Kind) => false,
        Some(_) if object["type"] == BUNDLE_LABEL => false,
        Some(
            exclusion @ (ExclusionReason::HubOnly
            | ExclusionReason::BuiltInNamespace
            | ExclusionReason::ApplySetParent),
        ) => {
            print_stderr!("note: {} is not propagated: {exclusion}", object.to_key());
            false
        }
        _ => true,
    }
}

/// Plans the hub repeatedly until `list_blockers` returns no objects.
pub(crate) async fn wait_until_unblocked(
    hub: &Client,
    scope: &NamespaceScope,
    timeout: Duration,
    mut list_blockers: impl FnMut(&PlanSet) -> Vec<(ObjectKey, String)>,
) -> anyhow::Result<()> {
    poll_plans(hub, scope, &[], timeout, async |plan_set| {
        Ok(list_blockers(&plan_set))
    })
    .await
}

/// Like [`wait_until_unblocked`], but plans only what `named_keys` need, if there are any.
async fn poll_plans(
    hub: &Client,
    scope: &NamespaceScope,
    named_keys: &[ObjectKey],
    timeout: Duration,
    mut list_blockers: impl AsyncFnMut(PlanSet) -> anyhow::Result<Vec<(ObjectKey, String)>>,
) -> anyhow::Result<()> {
    let mut poll = async || {
        let blockers = list_blockers(live::plan_hub_objects(hub, scope, named_keys).await?)
            .await?
            .into_iter();
        anyhow::Ok(
            blockers
                .map(|(key, blocker)| escape_control_chars(&format!("{key}: {blocker}")))
                .collect::<Vec<_>>(),
        )
    };
    let _progress = Progress::start_spinner("Waiting for the members");
    let wait_started_at = Instant::now();
    let mut last_blockers = Vec::new();
    let mut last_polled_at = wait_started_at;
    let poll_loop = async {
        loop {
            let poll_started_at = Instant::now();
            let blockers = match poll().await {
                Ok(blockers) => blockers,
                // The hub responded to a previous poll, so it may only be restarting.
                Err(error) if !last_blockers.is_empty() && error.is::<client::Error>() => {
                    vec![escape_control_chars(&format!("{error:#}"))]
                }
                Err(error) => return Err(error),
            };
            if blockers.is_empty() {
                return Ok(());
            }
            if blockers.first() != last_blockers.first() {
                let count_suffix = if blockers.len() > 1 {
                    format!(" (and {} more)", blockers.len() - 1)
                } else {
                    String::new()
                };
                print_stderr!("waiting for {}{count_suffix}", blockers[0]);
            }
            last_blockers = blockers;
            last_polled_at = poll_started_at;
            // The interval scales with the poll duration, up to half of the elapsed time.
            tokio::time::sleep(
                BASE_POLL_INTERVAL
                    .max(poll_started_at.elapsed() * 2)
                    .min(wait_started_at.elapsed() / 2),
            )
            .await;
        }
    };
    if let Ok(result) = tokio::time::timeout(timeout, poll_loop).await {
        return result;
    }
    // On a slow hub the last completed poll can be as old as the whole wait.
    let mut age_suffix = String::new();
    match tokio::time::timeout(timeout.min(FINAL_POLL_TIMEOUT), poll()).await {
        Ok(Ok(blockers)) if blockers.is_empty() => return Ok(()),
        Ok(Ok(blockers)) => last_blockers = blockers,
        _ if last_blockers.is_empty() => {}
        _ => age_suffix = format!("; as of {}s ago:", last_polled_at.elapsed().as_secs()),
    }
    let omitted = last_blockers
        .len()
        .checked_sub(MAX_REPORTED_OBJECTS + 1)
        .map(|omitted| format!("and {} more", omitted + 1));
    let lines: Vec<String> = last_blockers
        .into_iter()
        .take(MAX_REPORTED_OBJECTS)
        .chain(omitted)
        .collect();
    bail!(
        "timed out after {timeout:?}{age_suffix}\n{}",
        if lines.is_empty() {
            "no poll of the hub completed".into()
        } else {
            lines.join("\n")
        }
    )
}

/// Returns each selected template, with the reason if it does not satisfy `goal`.
fn evaluate_templates(
    plan_set: &PlanSet,
    versions: &CurrentVersions,
    selection: &TemplateSelection,
    goal: WaitCondition,
) -> Vec<(ObjectKey, Option<String>)> {
    let is_bound =
        |entry: &PlannedTemplate| entry.plan.binding.is_some() || entry.prior_binding.is_some();
    let selected = plan_set
        .templates
        .iter()
        .filter(|entry| selection.contains_template(&entry.template.key));
    if goal == WaitCondition::Deleted {
        let bound = selected.filter(|entry| is_bound(entry));
        let present = bound.map(|entry| {
            (
                entry.template.key.clone(),
                Some("the template still exists on the hub".to_owned()),
            )
        });
        let removed = plan_set.removals.iter().map(|(binding, _)| binding);
        let removed =
            removed.filter(|binding| selection.contains_template(&binding.get_template_key()));
        return present
            .chain(removed.map(|binding| {
                (
                    binding.get_template_key(),
                    describe_remaining_clusters(binding),
                )
            }))
            .collect();
    }
    // The member objects of an excluded template are never updated, so it is awaited only by name.
    let is_excluded = |entry: &PlannedTemplate| {
        matches!(
            plan_set.context.find_claiming_policy(&entry.template, None),
            Err(UnclaimedReason::Excluded(_))
        )
    };
    let included = selected.filter(|entry| {
        !selection.named_keys.is_empty()
            || (is_bound(entry) && !is_excluded(entry))
            || is_selected_and_undecodable(plan_set, entry)
    });
    let evaluate = |entry: &PlannedTemplate| {
        (
            entry.template.key.clone(),
            list_decode_errors(plan_set, entry)
                .into_iter()
                .next()
                .or_else(|| check_wait_condition(&plan_set.context, versions, entry, goal).err()),
        )
    };
    let mut results: Vec<_> = included.map(evaluate).collect();
    let evaluated_keys: HashSet<&ObjectKey> = results.iter().map(|(key, _)| key).collect();
    let absent: Vec<&ObjectKey> = selection
        .named_keys
        .iter()
        .filter(|key| !evaluated_keys.contains(key))
        .collect();
    let missing = || Some(plan_set.context.describe_missing_binding(None));
    results.extend(absent.into_iter().map(|key| (key.clone(), missing())));
    results
}

/// Describes the clusters that still have objects of a deleted template.
fn describe_remaining_clusters(binding: &ResourceBinding) -> Option<String> {
    let clusters = binding.spec.list_clusters_with_objects();
    (!clusters.is_empty()).then(|| {
        format!(
            "member objects are still on {}",
            format_truncated_list(clusters.iter(), 5)
        )
    })
}

/// Whether the status of `binding` describes the plan of `planned`.
fn is_status_of_plan(
    context: &PlanContext,
    versions: &CurrentVersions,
    planned: &PlannedTemplate,
    binding: &ResourceBinding,
) -> bool {
    let PlannedTemplate { template, plan, .. } = planned;
    if !has_keyed_revision(&template.key, &plan.expansion.input_keys) {
        return plan.matches_stored_revision(&binding.status);
    }
    // The template's own status, which commands read next, is a separate write.
    let is_template_status_current = api::SECRET.matches_key(&template.key)
        || template.parse_status()["observedGeneration"] == template.parse_object().generation();
    (plan.binding.as_ref()).is_some_and(|spec| spec.clusters == binding.spec.clusters)
        && versions.are_observed(context, planned)
        && is_template_status_current
}

fn check_wait_condition(
    context: &PlanContext,
    versions: &CurrentVersions,
    planned @ PlannedTemplate {
        prior_binding,
        plan,
        ..
    }: &PlannedTemplate,
    goal: WaitCondition,
) -> Result<(), String> {
    if !plan.scheduled.is_true() {
        return Err(plan.scheduled.message.clone());
    }
    let is_current = |binding: &&ResourceBinding| {
        binding.status.observed_generation == binding.metadata.generation
            && is_status_of_plan(context, versions, planned, binding)
    };
    let Some(binding) = prior_binding.as_ref().filter(is_current) else {
        // A rollout can suspend the update, which the FullyApplied condition reports.
        let applied = prior_binding.as_ref().and_then(|binding| {
            condition::find_condition(&binding.status.conditions, condition::FULLY_APPLIED)
        });
        let suspension_message = applied
            .filter(|applied| applied.has_reason(SyncState::Suspended))
            .map(|applied| applied.message.as_str());
        return Err(suspension_message
            .unwrap_or("the hub has not processed the latest change")
            .to_owned());
    };
    let is_not_ready = |name: &&str| {
        context
            .get_cluster(name)
            .is_some_and(|cluster| cluster.is_not_ready())
    };
    if let Some(cluster_name) = binding
        .spec
        .list_target_clusters()
        .into_iter()
        .find(is_not_ready)
    {
        return Err(format!("{cluster_name} is not ready"));
    }
    for type_ in [condition::FULLY_APPLIED]
        .into_iter()
        .chain((goal == WaitCondition::Healthy).then_some(condition::HEALTHY))
    {
        match condition::find_condition(&binding.status.conditions, type_) {
            Some(stored_condition) if stored_condition.is_true() => {}
            Some(stored_condition) if !stored_condition.message.is_empty() => {
                return Err(stored_condition.message.clone());
            }
            _ => return Err(binding.status.summary.clone()),
        }
    }
    Ok(())
}
