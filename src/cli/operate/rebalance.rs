//! `pennant rebalance`.

use anyhow::Context;
use jiff::Timestamp;
use serde_json::json;

use super::placement_diff;
use super::selection::{TemplateSelection, reject_unbound_objects};
use crate::api::binding::{self, ResourceBinding};
use crate::api::object::escape_control_chars;
use crate::cli::connection::ConnectionArgs;
use crate::cli::preview::live::read_plan_inputs;
use crate::cli::write_stdout;
use crate::preview::application::plan_with_renderer;
use crate::preview::{is_binding_name_of, list_decode_errors, list_undecodable_bindings};
use crate::propagation::plan::PlannedTemplate;
use crate::runtime::client;
use crate::runtime::client::ApiRequest;
use crate::runtime::stderr::print_stderr;

#[derive(clap::Args)]
pub(crate) struct RebalanceArgs {
    /// KIND, KIND NAME... or KIND/NAME...
    #[arg(value_name = "OBJECT", required_unless_present = "all")]
    objects: Vec<String>,
    /// Reschedule all objects, in --namespace if set or else in all namespaces
    #[arg(long, conflicts_with = "objects")]
    all: bool,
    /// Show the new placements without changing anything
    #[arg(long)]
    dry_run: bool,
}

pub(crate) async fn run_rebalance(
    args: RebalanceArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let hub = connection_args.build_client().await?;
    let selection = TemplateSelection::from_arguments(&args.objects, connection_args, &hub).await?;
    let scope = selection.to_namespace_scope();
    let mut inputs = read_plan_inputs(&hub, &scope, &selection.list_named_keys()).await?;
    let now = Timestamp::now().to_string();
    let mut unbound = selection.named_keys.clone();
    for binding in &mut inputs.bindings {
        let template = binding.get_template_key();
        if selection.contains_template(&template) {
            binding.spec.reschedule_triggered_at.clone_from(&now);
            unbound.retain(|key| *key != template);
        }
    }
    let plan_set = plan_with_renderer(inputs, Timestamp::now(), None);
    let mut unschedulable = Vec::new();
    for (key, message) in
        list_undecodable_bindings(&plan_set, |key| selection.may_contain_binding(key))
    {
        unbound.retain(|template| !is_binding_name_of(&key, template));
        unschedulable.push(escape_control_chars(&message));
    }
    reject_unbound_objects(&hub, &unbound).await?;

    let mut rescheduled = Vec::new();
    for entry @ PlannedTemplate {
        template,
        prior_binding,
        plan,
        ..
    } in &plan_set.templates
    {
        if !selection.contains_template(&template.key) {
            continue;
        }
        if prior_binding.is_some()
            && let Some(error) = list_decode_errors(&plan_set, entry).first()
        {
            unschedulable.push(escape_control_chars(&format!("{}: {error}", template.key)));
            continue;
        }
        let (Some(binding), Some(planned_spec)) = (prior_binding, &plan.binding) else {
            continue;
        };
        if plan.policy.is_none() {
            continue;
        }
        // An unschedulable request is not stored, since it would move replicas at an arbitrary
        // later time.
        if !plan.scheduled.is_true() {
            unschedulable.push(escape_control_chars(&format!(
                "{}: {}",
                template.key, plan.scheduled.message
            )));
        } else if (&binding.spec.clusters, &binding.spec.affinity_name)
            != (&planned_spec.clusters, &planned_spec.affinity_name)
        {
            rescheduled.push((entry, binding));
        }
    }
    if !rescheduled.is_empty() {
        let note = if args.dry_run { "dry run" } else { "" };
        write_stdout(placement_diff::format_placement_diff(
            rescheduled
                .iter()
                .map(|(entry, _)| (*entry, note.to_owned())),
        ))?;
    } else if unschedulable.is_empty() {
        print_stderr!("no placement would change");
    }
    for (entry, ResourceBinding { metadata, .. }) in
        rescheduled.into_iter().filter(|_| !args.dry_run)
    {
        let path = client::build_path_from_metadata(
            binding::get_binding_resource(&metadata.namespace),
            metadata,
        );
        let patch = json!({"spec": {"rescheduleTriggeredAt": now}});
        hub.send_request(ApiRequest::merge_patch(path, &patch))
            .await
            .with_context(|| format!("cannot rebalance {}", entry.template.key))?;
    }
    anyhow::ensure!(
        unschedulable.is_empty(),
        "these objects cannot be rescheduled, and keep their placement:\n{}",
        unschedulable.join("\n")
    );
    Ok(())
}
