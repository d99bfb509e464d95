//! `pennant taint`, `cordon` and `uncordon`.

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api;
use crate::api::cluster::{Cluster, Taint, TaintEffect};
use crate::api::labels;
use crate::api::object::ObjectExt;
use crate::api::selector::{is_valid_label_key, is_valid_label_value};
use crate::cli::clients::get_cluster;
use crate::cli::connection::ConnectionArgs;
use crate::cli::write_stdout;
use crate::propagation::scheduler::format_taint;
use crate::runtime::client;
use crate::runtime::client::{ApiRequest, Client, WriteMode};

/// The maximum number of attempts for a patch that fails with a conflict.
const MAX_PATCH_ATTEMPTS: usize = 8;

#[derive(clap::Args)]
pub(crate) struct MemberArgs {
    /// The member names
    #[arg(required = true, value_name = "CLUSTER")]
    names: Vec<String>,
    /// Show the result without changing anything
    #[arg(long)]
    dry_run: bool,
}

#[derive(clap::Args)]
pub(crate) struct TaintArgs {
    /// The members, then the changes: KEY[=VALUE]:EFFECT adds a taint, and KEY[:EFFECT]- removes
    /// one
    #[arg(required = true, num_args = 2.., value_name = "CLUSTER|TAINT")]
    arguments: Vec<String>,
    /// Replace the value of an existing taint
    #[arg(long)]
    overwrite: bool,
    /// Show the result without changing anything
    #[arg(long)]
    dry_run: bool,
}

/// How to handle an existing taint with the same key and effect but a different value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TaintConflictPolicy {
    Overwrite,
    Reject,
}
#[derive(Debug, PartialEq)]
pub(crate) enum TaintChange {
    Add {
        taint: Taint,
        on_existing: TaintConflictPolicy,
    },
    Remove {
        key: String,
        effect: Option<TaintEffect>,
        must_exist: bool,
    },
}

impl TaintChange {
    fn from_argument(text: &str, on_existing: TaintConflictPolicy) -> anyhow::Result<Self> {
        let body = text.strip_suffix('-').unwrap_or(text);
        let (pair, effect) = body
            .split_once(':')
            .map_or((body, None), |(pair, effect)| (pair, Some(effect)));
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        ensure!(
            is_valid_label_key(key),
            "{text:?}: the key must be a label key"
        );
        ensure!(
            is_valid_label_value(value),
            "{text:?}: the value must be a label value"
        );
        let invalid_effect_error = || {
            anyhow::anyhow!(
                "{text:?}: the effect must be NoSchedule, PreferNoSchedule or NoExecute"
            )
        };
        let effect = effect
            .map(|name| TaintEffect::deserialize(json!(name)).map_err(|_| invalid_effect_error()))
            .transpose()?;
        if body != text {
            return Ok(Self::Remove {
                key: key.to_owned(),
                effect,
                must_exist: true,
            });
        }
        Ok(Self::Add {
            taint: Taint {
                key: key.to_owned(),
                value: value.to_owned(),
                effect: effect.ok_or_else(invalid_effect_error)?,
                time_added: None,
            },
            on_existing,
        })
    }

    fn apply_to_taints(&self, taints: &mut Vec<Taint>) -> anyhow::Result<()> {
        match self {
            Self::Add { taint, on_existing } => {
                match taints
                    .iter_mut()
                    .find(|existing| existing.key == taint.key && existing.effect == taint.effect)
                {
                    None => taints.push(taint.clone()),
                    // `timeAdded` is kept, so that repeating the command does not restart
                    // tolerations.
                    Some(existing) if existing.value == taint.value => {}
                    Some(existing) if *on_existing == TaintConflictPolicy::Overwrite => {
                        *existing = taint.clone()
                    }
                    Some(existing) => bail!(
                        "taint {} already exists; pass --overwrite to replace it",
                        format_taint(existing)
                    ),
                }
            }
            Self::Remove {
                key,
                effect,
                must_exist,
            } => {
                let before = taints.len();
                taints.retain(|taint| {
                    taint.key != *key || effect.is_some_and(|effect| effect != taint.effect)
                });
                ensure!(
                    !must_exist || taints.len() < before,
                    "taint {key} not found"
                );
            }
        }
        Ok(())
    }
}

pub(crate) async fn run_cordon(
    members: MemberArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let taint = Taint::new(labels::UNSCHEDULABLE_TAINT, TaintEffect::NoSchedule);
    members
        .update_taints(
            &[TaintChange::Add {
                taint,
                on_existing: TaintConflictPolicy::Overwrite,
            }],
            "cordoned",
            connection_args,
        )
        .await
}

pub(crate) async fn run_uncordon(
    members: MemberArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let remove = |key: &str| TaintChange::Remove {
        key: key.to_owned(),
        effect: None,
        must_exist: false,
    };
    members
        .update_taints(
            &[labels::UNSCHEDULABLE_TAINT, labels::DRAINED_TAINT].map(remove),
            "uncordoned",
            connection_args,
        )
        .await
}

pub(crate) async fn run_taint(
    TaintArgs {
        arguments,
        overwrite,
        dry_run,
    }: TaintArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let (changes, mut names): (Vec<_>, Vec<_>) = arguments
        .into_iter()
        .partition(|argument| argument.contains([':', '=']) || argument.ends_with('-'));
    // karmadactl's syntax has the kind as the first argument.
    if names.len() > 1 && ["cluster", "clusters"].contains(&names[0].as_str()) {
        names.remove(0);
    }
    ensure!(!names.is_empty(), "at least one cluster name is required");
    ensure!(
        !changes.is_empty(),
        "at least one taint is required: KEY[=VALUE]:EFFECT adds one, and KEY[:EFFECT]- removes \
         one"
    );
    let on_existing = if overwrite {
        TaintConflictPolicy::Overwrite
    } else {
        TaintConflictPolicy::Reject
    };
    let changes = changes
        .iter()
        .map(|text| TaintChange::from_argument(text, on_existing))
        .collect::<anyhow::Result<Vec<_>>>()?;
    let has_addition = changes
        .iter()
        .any(|change| matches!(change, TaintChange::Add { .. }));
    MemberArgs { names, dry_run }
        .update_taints(
            &changes,
            if has_addition { "tainted" } else { "untainted" },
            connection_args,
        )
        .await
}

impl MemberArgs {
    async fn update_taints(
        &self,
        changes: &[TaintChange],
        outcome: &str,
        connection_args: &ConnectionArgs,
    ) -> anyhow::Result<()> {
        let hub = connection_args.build_client().await?;
        // All members are validated first, so that an error for one leaves all unchanged.
        for name in &self.names {
            compute_taints(&get_cluster(&hub, name).await?, changes)?;
        }
        let mode = if self.dry_run {
            WriteMode::DryRun
        } else {
            WriteMode::Persist
        };
        for name in &self.names {
            let already = if patch_taints(&hub, name, changes, mode).await? {
                ""
            } else {
                "already "
            };
            write_stdout(format!(
                "cluster/{name} {already}{outcome}{}\n",
                if self.dry_run { " (dry run)" } else { "" }
            ))?;
        }
        Ok(())
    }
}

/// Returns the taints of the Cluster `object` after `changes`, or `None` if they are unchanged.
pub(crate) fn compute_taints(
    object: &Value,
    changes: &[TaintChange],
) -> anyhow::Result<Option<Vec<Taint>>> {
    let error_context = || format!("cluster {}", object.name());
    let before = Cluster::from_object(object)
        .with_context(error_context)?
        .spec
        .taints;
    let mut taints = before.clone();
    for change in changes {
        change
            .apply_to_taints(&mut taints)
            .with_context(error_context)?;
    }
    Ok((taints != before).then_some(taints))
}

/// Applies `changes` to the Cluster `name`, and returns whether its taints changed.
pub(crate) async fn patch_taints(
    hub: &Client,
    name: &str,
    changes: &[TaintChange],
    mode: WriteMode,
) -> anyhow::Result<bool> {
    for _ in 0..MAX_PATCH_ATTEMPTS {
        let object = get_cluster(hub, name).await?;
        let Some(taints) = compute_taints(&object, changes)? else {
            return Ok(false);
        };
        let patch = json!({
            "metadata": {"resourceVersion": object.get_metadata_field("resourceVersion")},
            "spec": {"taints": taints},
        });
        let request =
            ApiRequest::merge_patch(client::build_object_path(api::CLUSTER, "", name), &patch);
        match hub
            .send_request(if mode == WriteMode::DryRun {
                request.with_param("dryRun", "All")
            } else {
                request
            })
            .await
        {
            Err(error) if error.is_conflict() => {}
            other => {
                return other
                    .map(|_| true)
                    .with_context(|| format!("cannot patch the taints of cluster {name}"));
            }
        }
    }
    bail!(
        "cannot patch the taints of cluster {name}: {MAX_PATCH_ATTEMPTS} attempts failed with a \
         conflict"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn taint_changes_follow_kubectl_syntax() {
        let apply_change = |text: &str, on_existing| {
            let taints = json!([
                {"key": "k", "value": "v", "effect": "NoSchedule"},
                {"key": "k", "effect": "NoExecute"},
            ]);
            let cluster = json!({"metadata": {"name": "eu"}, "spec": {"taints": taints}});
            match TaintChange::from_argument(text, on_existing)
                .and_then(|change| compute_taints(&cluster, &[change]))
            {
                Ok(Some(taints)) => taints
                    .iter()
                    .map(format_taint)
                    .collect::<Vec<_>>()
                    .join(" "),
                Ok(None) => "unchanged".to_owned(),
                Err(error) => format!("{error:#}"),
            }
        };
        assert_eq!(
            apply_change("k=w:NoSchedule", TaintConflictPolicy::Overwrite),
            "k=w:NoSchedule k:NoExecute"
        );
        for (text, expected) in [
            (
                "a.io/b:NoExecute",
                "k=v:NoSchedule k:NoExecute a.io/b:NoExecute",
            ),
            ("k=v:NoSchedule", "unchanged"),
            (
                "k=w:NoSchedule",
                "cluster eu: taint k=v:NoSchedule already exists; pass --overwrite to replace it",
            ),
            ("k:NoExecute-", "k=v:NoSchedule"),
            ("k-", ""),
            ("other-", "cluster eu: taint other not found"),
            (
                "k=v",
                r#""k=v": the effect must be NoSchedule, PreferNoSchedule or NoExecute"#,
            ),
            (
                "a b:NoSchedule",
                r#""a b:NoSchedule": the key must be a label key"#,
            ),
        ] {
            assert_eq!(apply_change(text, TaintConflictPolicy::Reject), expected);
        }
    }
}
