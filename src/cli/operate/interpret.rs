//! `pennant interpret`: runs the resource interpreter offline. Flag names match karmadactl's.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api;
use crate::api::health::{AggregatedStatusItem, ObservedStatus, ResourceHealth};
use crate::api::object::{ObjectExt, escape_control_chars};
use crate::cli::input::ManifestArgs;
use crate::cli::{format_table, write_stdout};
use crate::manifest::{self, ManifestDocument, ManifestSources};
use crate::propagation::interpreter::{
    InterpreterHook, InterpreterRegistry, TEMPLATE_GENERATION_FIELD,
};
use crate::runtime::stderr::print_stderr;

#[derive(clap::Args)]
pub(crate) struct InterpretArgs {
    #[command(flatten)]
    input: ManifestArgs,
    /// Only validate the customizations in the files
    #[arg(
        long,
        required_unless_present = "operation",
        conflicts_with = "operation"
    )]
    check: bool,
    /// The interpreter operation to run
    #[arg(long, value_enum, ignore_case = true)]
    operation: Option<InterpretOperation>,
    /// The resource template, as stored on the hub
    #[arg(long, value_name = "FILE", required_if_eq("operation", "retain"))]
    desired_file: Option<PathBuf>,
    /// The live object, as stored on a member
    #[arg(long, value_name = "FILE", required_if_eq("operation", "retain"))]
    observed_file: Option<PathBuf>,
    /// For aggregateStatus: items with clusterName, applied, health and status, as a list or as
    /// documents
    #[arg(long, value_name = "FILE")]
    status_file: Option<PathBuf>,
    /// For reviseReplica: the replica count assigned to the cluster
    #[arg(long, value_name = "N", required_if_eq("operation", "reviseReplica"))]
    desired_replica: Option<u32>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "camelCase")]
enum InterpretOperation {
    Retain,
    InterpretReplica,
    ReviseReplica,
    InterpretStatus,
    AggregateStatus,
    InterpretHealth,
    InterpretDependency,
    InterpretComponent,
    InterpretPodSelector,
}

impl InterpretOperation {
    fn to_hook(self) -> InterpreterHook {
        match self {
            Self::Retain => InterpreterHook::Retain,
            Self::InterpretReplica => InterpreterHook::GetReplicas,
            Self::ReviseReplica => InterpreterHook::ReviseReplica,
            Self::InterpretStatus => InterpreterHook::ReflectStatus,
            Self::AggregateStatus => InterpreterHook::AggregateStatus,
            Self::InterpretHealth => InterpreterHook::InterpretHealth,
            Self::InterpretDependency => InterpreterHook::GetDependencies,
            Self::InterpretComponent => InterpreterHook::GetComponents,
            Self::InterpretPodSelector => InterpreterHook::GetPodSelector,
        }
    }
}

pub(crate) fn run_interpret(args: &InterpretArgs) -> anyhow::Result<()> {
    let mut customizations = args.input.load_documents()?;
    customizations.retain(|document| api::INTERPRETER.matches_key(&document.object.to_key()));
    let requires_customization = args.check || !args.input.is_empty();
    ensure!(
        !requires_customization || !customizations.is_empty(),
        "the files passed with -f contain no {}",
        api::INTERPRETER.kind
    );
    let interpreters = compile_customizations(&customizations)?;
    let Some(operation) = args.operation else {
        let build_row = |ManifestDocument { object, .. }: &ManifestDocument| {
            let target = &object["spec"]["target"];
            let scripts = &object["spec"]["customizations"];
            let hooks = InterpreterHook::ALL
                .iter()
                .filter(|(_, key)| !scripts[key].is_null())
                .map(|(hook, _)| hook.get_function_name());
            let target = format!("{} {}", target.api_version(), target.kind());
            vec![
                object.name().to_owned(),
                target,
                hooks.collect::<Vec<_>>().join(", "),
            ]
        };
        return write_stdout(format_table(
            &["NAME", "TARGET", "HOOKS"],
            customizations.iter().map(build_row),
        ));
    };
    write_stdout(manifest::to_yaml(&run_operation(
        &interpreters,
        operation,
        args,
    )?))
}

fn compile_customizations(
    customizations: &[ManifestDocument],
) -> anyhow::Result<InterpreterRegistry> {
    let mut interpreters = InterpreterRegistry::default();
    let mut errors = Vec::new();
    for ManifestDocument { object, location } in customizations {
        for error in interpreters
            .insert_customization(object)
            .err()
            .into_iter()
            .flat_map(|validation_errors| validation_errors.0)
        {
            errors.push(escape_control_chars(&format!(
                "{}: {error}",
                location.locate_field(&error.field)
            )));
        }
    }
    ensure!(errors.is_empty(), "{}", errors.join("\n"));
    Ok(interpreters)
}

fn run_operation(
    interpreters: &InterpreterRegistry,
    operation: InterpretOperation,
    args: &InterpretArgs,
) -> anyhow::Result<Value> {
    let desired = args
        .desired_file
        .as_deref()
        .map(load_single_object)
        .transpose()?;
    let observed = args
        .observed_file
        .as_deref()
        .map(load_single_object)
        .transpose()?;
    let prefers_observed = matches!(
        operation,
        InterpretOperation::InterpretStatus | InterpretOperation::InterpretHealth
    );
    let object = if prefers_observed {
        observed.as_ref().or(desired.as_ref())
    } else {
        desired.as_ref().or(observed.as_ref())
    };
    let mut object = object
        .context("the operation requires --desired-file or --observed-file")?
        .clone();

    let hook = operation.to_hook();
    if interpreters
        .find_customization_name(object.api_version(), object.kind(), hook)
        .is_none()
    {
        let missing_hook_message = escape_control_chars(&format!(
            "{} {} has no {} hook",
            object.api_version(),
            object.kind(),
            hook.get_function_name()
        ));
        ensure!(
            hook != InterpreterHook::AggregateStatus,
            missing_hook_message
        );
        print_stderr!("note: {missing_hook_message}, so the built-in rule is used");
    }
    Ok(match operation {
        InterpretOperation::Retain => {
            let observed = observed.context("retain requires --observed-file")?;
            json!({"retained": interpreters.retain_fields(object, &observed)?})
        }
        InterpretOperation::InterpretReplica => match interpreters.get_workload(&object)? {
            Some(workload) => {
                let requires = json!({"resourceRequest": workload.requests});
                json!({"replica": workload.replicas, "requires": requires})
            }
            None => json!({"replica": null}),
        },
        InterpretOperation::ReviseReplica => {
            let replicas = args
                .desired_replica
                .context("reviseReplica requires --desired-replica")?;
            json!({"revised": interpreters.revise_replicas(object, replicas.into())?})
        }
        InterpretOperation::InterpretStatus => {
            json!({"status": interpreters.reflect_status(&object)?})
        }
        InterpretOperation::InterpretHealth => match interpreters.observe_status(&object) {
            ObservedStatus {
                health_error: Some(error),
                ..
            } => bail!(error),
            ObservedStatus { health, .. } => {
                json!({"healthy": health == ResourceHealth::Healthy, "health": health})
            }
        },
        InterpretOperation::InterpretDependency => {
            json!({"dependencies": interpreters.get_dependencies(&object)?})
        }
        InterpretOperation::InterpretComponent => {
            let components = interpreters.get_components(&object)?.into_iter().map(|component| {
                json!({"replicas": component.replicas, "replicaRequirements": {"resourceRequest": component.requests}})
            });
            json!({"components": components.collect::<Vec<_>>()})
        }
        InterpretOperation::InterpretPodSelector => {
            json!({"podSelector": interpreters.get_pod_selector(&object)?})
        }
        InterpretOperation::AggregateStatus => {
            let items = args
                .status_file
                .as_deref()
                .map(load_status_items)
                .transpose()?
                .unwrap_or_default();
            if let Some(status) = aggregate_status_items(interpreters, &object, &items)? {
                object["status"] = status;
            }
            json!({"aggregatedStatus": object})
        }
    })
}

fn load_single_object(file: &Path) -> anyhow::Result<Value> {
    match <[ManifestDocument; 1]>::try_from(
        ManifestSources {
            files: vec![file.to_owned()],
            ..ManifestSources::default()
        }
        .load_documents()?,
    ) {
        Ok([document]) => Ok(document.object),
        Err(documents) => bail!(
            "{}: expected one object, but found {}",
            file.display(),
            documents.len()
        ),
    }
}

/// An entry of Karmada's `aggregatedStatus`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct StatusFileItem {
    #[serde(default)]
    cluster_name: String,
    applied: Option<bool>,
    #[serde(default)]
    health: ResourceHealth,
    status: Option<Value>,
}

fn load_status_items(file: &Path) -> anyhow::Result<Vec<StatusFileItem>> {
    let mut items = Vec::new();
    for (value, location) in manifest::read_values(file)? {
        let entries = match value {
            Value::Array(entries) => entries,
            entry => vec![entry],
        };
        for entry in entries {
            let (item, unknown_fields) = api::decode_field(&json!({"item": entry}), "item")
                .map_err(|error| location.create_error(error))?;
            if let Some(field) = unknown_fields
                .iter()
                .find(|field| *field != "item.appliedMessage")
            {
                bail!(location.create_error(format!("{field}: unknown field")));
            }
            items.push(item);
        }
    }
    Ok(items)
}

fn aggregate_status_items(
    interpreters: &InterpreterRegistry,
    template: &Value,
    items: &[StatusFileItem],
) -> anyhow::Result<Option<Value>> {
    let observation = |item: &StatusFileItem| ObservedStatus {
        health: item.health,
        status: item.status.clone(),
        ..ObservedStatus::new_without_status()
    };
    let observations: Vec<ObservedStatus> = items.iter().map(observation).collect();
    let cluster_statuses = items
        .iter()
        .zip(&observations)
        .map(|(item, observed_status)| {
            let StatusFileItem {
                cluster_name,
                applied,
                status,
                ..
            } = item;
            let template_generation = status
                .as_ref()
                .and_then(|status: &Value| status[TEMPLATE_GENERATION_FIELD].as_i64());
            let is_current = applied.unwrap_or(true)
                && template_generation.is_none_or(|generation| generation == template.generation());
            AggregatedStatusItem {
                cluster: cluster_name,
                is_current,
                observed_status: Some(observed_status),
            }
        });
    Ok(interpreters.aggregate_status(
        template,
        &cluster_statuses.collect::<Vec<_>>(),
        Timestamp::now(),
    )?)
}
