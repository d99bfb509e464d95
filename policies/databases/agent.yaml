# The scripts of the containers that a database gets for `backup.s3`, `restoreFrom`, `roles`, `databases` or `pooler`.
# They are copied verbatim, beside the database's settings.json. See docs/database-backups.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: database-agent
  namespace: pennant-system
data:
  agent: |
    #!/bin/bash
    # agent run-agent | run-restore | run-pooler    the command of each container
    # agent list NAMESPACE DATABASE | backup        for `pennant db`; prints JSON, also on an error
    source /etc/pennant/common.sh
    # shellcheck source=/dev/null
    source "/etc/pennant/$DRIVER.sh"

    readonly LOOP_SECONDS=5 RETRY_SECONDS=20
    # Each change of the status is a write to the member and to the hub, so a healthy archive updates it only this often.
    readonly STATUS_PERIOD_SECONDS=300

    # Runs a task in its own process, where `set -e` applies. On a failure, prints the cause.
    run_task() {
      local log status=0
      log=$(mktemp -p "$STATE")
      "$0" task "$@" 2>"$log" || status=$?
      cat "$log" >&2
      ((status == 0)) || extract_error "$log" >&3
      rm "$log"
      return $status
    }

    declare -A task_pids
    # Starts a task in the background, unless it is running or has just failed.
    start_task() {
      local error_file=$TASKS/$1.error
      ! kill -0 "${task_pids[$1]:-}" 2>/dev/null || return 0
      [[ ! -e $error_file ]] || ((EPOCHSECONDS - $(stat -c %Y "$error_file") >= RETRY_SECONDS)) || return 0
      (
        if message=$(run_task "$1" 3>&1 >&2); then
          rm -f "$error_file"
        else
          write_file "$error_file" <<<"$2: $message"
        fi
      ) &
      task_pids[$1]=$!
    }

    refresh_catalog() {
      local catalog
      catalog=$(describe_repository)
      write_file "$CATALOG" <<<"$catalog"
    }

    # The last backup's time comes from the repository, so a new leader runs a schedule that the old one missed.
    is_backup_due() {
      local now=$EPOCHSECONDS checked_until=0
      [[ ! -e $TASKS/schedule-checked ]] || checked_until=$(<"$TASKS/schedule-checked")
      jq -e --argjson now "$now" --argjson checked "$checked_until" --slurpfile settings "$SETTINGS" '
        $settings[0].backup.schedule as $cron
        | def is_scheduled: gmtime as [$_, $month, $day, $hour, $minute, $_, $weekday]
            | [($day | IN($cron.days[])), ($weekday | IN($cron.weekdays[]))]
            | (if $cron.matchesEitherDay then any else all end) and ($minute | IN($cron.minutes[]))
              and ($hour | IN($cron.hours[])) and ($month + 1 | IN($cron.months[]));
        .backups == [] or .needsBackup
          or (([(.backups[-1].time | fromdate), $checked] | max) as $since
            | any(range($since - $since % 60 + 60; $now + 1; 60); is_scheduled))' "$CATALOG" >/dev/null && return
      write_file "$TASKS/schedule-checked" <<<"$now"
      return 1
    }

    open_own_repository() {
      configure_storage
      select_repository "$REPOSITORY"
      exec {backup_lock}>"$STATE/backup.lock"
      flock "$backup_lock"
      if [[ ! -e $CATALOG || -e $TASKS/catalog-outdated ]]; then
        initialize_repository
        refresh_catalog
        rm -f "$TASKS/catalog-outdated"
      fi
    }

    back_up_and_expire() {
      log "creating a backup in $BUCKET$PREFIX/$REPOSITORY"
      create_backup
      refresh_catalog
      expire_backups
    }

    back_up_if_due() {
      open_own_repository
      if is_backup_due; then back_up_and_expire; fi
    }

    back_up_now() {
      [[ $IS_BACKUP_ENABLED == true ]] || fail "spec.backup.enabled is false"
      is_leader || fail "$KB_POD_NAME is not the leader"
      open_own_repository
      back_up_and_expire >&2
      jq -c '.backups[-1]' "$CATALOG"
    }

    # Prints CLUSTER/ID/COMPONENT for each repository of the database $2 in the namespace $1.
    find_repositories() {
      local paths
      paths=$(rclone lsf --dirs-only --recursive --max-depth 3 "s3:$BUCKET$PREFIX/$1/$2")
      paths=$(sed -En 's|^([[:alnum:]._-]+/[[:alnum:]]+/[[:alnum:]-]+)/$|\1|p' <<<"$paths")
      # A database that has one component may have named it differently.
      grep "/$KB_COMP_NAME\$" <<<"$paths" || echo "$paths"
    }

    describe_path() {
      configure_storage
      select_repository "$1"
      describe_repository
    }

    list_repositories() {
      local paths path description
      configure_storage
      paths=$(find_repositories "$1" "$2")
      for path in $paths; do
        description=$(run_task_as_json describe_path "$1/$2/$path")
        jq --arg path "$path" '. + ($path / "/" | {cluster: .[0], id: .[1]})' <<<"$description"
      done | jq -sc '{repositories: .}'
    }

    run_task_as_json() {
      local message
      { message=$(run_task "$@" 3>&1 >&4); } 4>&1 || jq -nc --arg error "$message" '{$error}'
    }

    restore_from_source() {
      local namespace database cluster id paths
      # The hub propagates the Secret independently of the StatefulSet, and the kubelet mounts it within a minute.
      while [[ ! -e $STORAGE_SECRET/accessKeyId ]] && ((SECONDS < 120)); do sleep 2; done
      configure_storage
      eval "$(jq -r '.restoreFrom | @sh "namespace=\(.namespace // env.KB_NAMESPACE) database=\(.database)
        cluster=\(.cluster // "") id=\(.id // "") TARGET_TIME=\(.time) ALLOW_EARLIER=\(.allowEarlier // false)"' "$SETTINGS")"
      (($(date -d "$TARGET_TIME" +%s) <= EPOCHSECONDS + 300)) || fail "$TARGET_TIME is in the future"
      paths=$(find_repositories "$namespace" "$database")
      mapfile -t paths < <(awk -F/ -v cluster="$cluster" -v id="$id" -v own="$REPOSITORY" -v parent="$namespace/$database/" \
        'NF && parent $0 != own && (cluster == "" || $1 "" == cluster) && (id == "" || $2 "" == id)' <<<"$paths")
      ((${#paths[@]} > 0)) ||
        fail "$BUCKET$PREFIX has no backups of $namespace/$database${cluster:+ on $cluster}${id:+ with the id $id}"
      ((${#paths[@]} == 1)) ||
        fail "$namespace/$database has several repositories; select one by cluster and id: ${paths[*]%/*}"
      select_repository "$namespace/$database/${paths[0]}"
      restore_repository
    }

    # Writes the status for the role probe, and the metrics.
    write_status() {
      local file status
      status=$(
        {
          [[ ! -e $CATALOG ]] || jq '{lastBackupTime: .backups[-1].time}' "$CATALOG"
          [[ ! -e $TASKS/published.json ]] || jq '{archivedUntil: (.until | floor | todate)}' "$TASKS/published.json"
          for file in "$TASKS"/*.error; do jq -R '{error: .}' "$file"; done
        } | jq -sc 'add // {} | map_values(values)'
      )
      if [[ ! -e $STATE/backup.json ]] || jq -e --argjson period $STATUS_PERIOD_SECONDS --slurpfile previous "$STATE/backup.json" '
        def get_time: .archivedUntil // "1970-01-01T00:00:00Z" | fromdate;
        $previous[0] as $previous | del(.archivedUntil) != ($previous | del(.archivedUntil))
          or (get_time - ($previous | get_time) | . < 0 or . >= $period)' <<<"$status" >/dev/null; then
        write_file "$STATE/backup.json" <<<"$status"
      fi
      {
        if [[ $1 == leader && $IS_BACKUP_ENABLED == true ]]; then
          [[ -e $TASKS/back_up_if_due.error || -e $TASKS/publish_archive_time.error ]] &&
            echo "pennant_backup_failing 1" || echo "pennant_backup_failing 0"
          jq -r '(.lastBackupTime | values | "pennant_backup_last_timestamp_seconds \(fromdate)"),
            (.archivedUntil | values | "pennant_backup_archived_timestamp_seconds \(fromdate)")' <<<"$status"
          print_driver_metrics || true
        fi
        df -B1 --output=avail,size "$DATA_DIRECTORY" |
          awk 'NR == 2 { print "pennant_volume_available_bytes", $1; print "pennant_volume_capacity_bytes", $2 }'
      } | sed "s/ /{database=\"$KB_CLUSTER_NAME\"} /" | write_file "$STATE/http/metrics.txt"
    }

    # Never exits by itself: a failing container would remove the pod from its Services.
    run_agent() {
      local role state last_state=
      set +e
      trap 'exit 0' TERM
      rm -rf "$STATE/scratch" "$STATE"/tmp.*
      mkdir -p "$STATE/http"
      busybox httpd -f -p 9188 -h "$STATE/http" &
      while true; do
        is_leader && role=leader || role=follower
        # A change of role, settings or storage credentials invalidates all that the tasks have cached.
        state=$role/$(cat "$SETTINGS" "$STORAGE_SECRET"/* </dev/null | sha256sum)
        if [[ $state != "$last_state" ]]; then
          load_settings
          rm -rf "$STATE"/tasks*
          TASKS=$(mktemp -d "$STATE/tasks.XXXXXX")
          CATALOG=$TASKS/catalog.json
          ln -s "$TASKS" "$STATE/tasks"
          last_state=$state
        fi
        if [[ $role == leader && $IS_BACKUP_ENABLED == true ]]; then
          start_task back_up_if_due "the backup failed"
        fi
        [[ $role == follower ]] || start_driver_tasks
        write_status "$role"
        sleep $LOOP_SECONDS &
        wait $!
      done
    }

    run_restore() {
      local message
      # KB_LEADER is the last observed leader, so a group that has one has been started before.
      [[ -z ${KB_LEADER:-} ]] && needs_restore || return 0
      trap 'exit 1' TERM
      (
        message=$(run_task restore_from_source 3>&1 >&2) && exit
        echo "$message" >/dev/termination-log
        exit 1
      ) &
      wait $!
    }

    case $1 in
      run-agent) run_agent ;;
      run-restore) run_restore ;;
      run-pooler) run_pooler ;;
      list) run_task_as_json list_repositories "$2" "$3" ;;
      backup) run_task_as_json back_up_now ;;
      task) "${@:2}" ;;
      *) fail "unknown command $1" ;;
    esac

  common.sh: |
    set -euo pipefail
    shopt -s inherit_errexit nullglob

    readonly SETTINGS=/etc/pennant/settings.json STORAGE_SECRET=/etc/pennant-s3 STATE=/run/pennant
    # What the tasks have cached, and their errors. A task keeps the directory that it started with.
    TASKS=$(readlink -f "$STATE/tasks")
    CATALOG=$TASKS/catalog.json

    log() { echo "pennant: $*" >&2; }

    fail() {
      echo "ERROR: $*" >&2
      exit 1
    }

    # Replaces the file $1 with standard input, atomically.
    write_file() {
      local temporary_file=$1.$BASHPID
      cat >"$temporary_file" && mv "$temporary_file" "$1"
    }

    load_settings() {
      eval "$(jq -r '@sh "DRIVER=\(.driver) LEADER_ROLE=\(.leaderRole) DATA_DIRECTORY=\(.dataDirectory // "/")
        REPOSITORY=\(.repository) IS_ENCRYPTED=\(.encrypted) IS_BACKUP_ENABLED=\(.backup != null)
        RETENTION_SECONDS=\(.backup.retentionSeconds) FULL_BACKUP_SECONDS=\(.backup.fullBackupSeconds)
        ARCHIVE_SECONDS=\(.backup.archiveSeconds) ENDPOINT=\(.s3.endpoint) REGION=\(.s3.region) BUCKET=\(.s3.bucket)
        PREFIX=\(.s3.prefix // "" | sub("^(?=.)"; "/")) IS_PATH_STYLE=\(.s3.pathStyle) SECRET_NAME=\(.s3.secretName)"' "$SETTINGS")"
    }

    has_leader_label() { [[ $(</etc/pennant-pod/role) == "$LEADER_ROLE" ]]; }

    read_secret_key() {
      [[ -s $STORAGE_SECRET/$1 ]] || fail "Secret $SECRET_NAME is missing on this member, or has no key $1"
      cat "$STORAGE_SECRET/$1"
    }

    # Defines the rclone remote `s3`. Credentials go only into the environment.
    configure_storage() {
      ACCESS_KEY_ID=$(read_secret_key accessKeyId)
      SECRET_ACCESS_KEY=$(read_secret_key secretAccessKey)
      [[ $IS_ENCRYPTED == false ]] || PASSPHRASE=$(read_secret_key passphrase)
      export RCLONE_CONFIG=/dev/null RCLONE_RETRIES=1 RCLONE_LOW_LEVEL_RETRIES=2 RCLONE_CONTIMEOUT=10s RCLONE_TIMEOUT=60s \
        RCLONE_CACHE_DIR=$STATE/rclone RCLONE_CONFIG_S3_TYPE=s3 RCLONE_CONFIG_S3_PROVIDER=Other \
        RCLONE_CONFIG_S3_ENDPOINT=$ENDPOINT RCLONE_CONFIG_S3_REGION=$REGION RCLONE_CONFIG_S3_NO_CHECK_BUCKET=true \
        RCLONE_CONFIG_S3_FORCE_PATH_STYLE=$IS_PATH_STYLE RCLONE_CONFIG_S3_ACCESS_KEY_ID=$ACCESS_KEY_ID \
        RCLONE_CONFIG_S3_SECRET_ACCESS_KEY=$SECRET_ACCESS_KEY
      [[ ! -s $STORAGE_SECRET/ca.crt ]] || export RCLONE_CA_CERT=$STORAGE_SECRET/ca.crt
    }

    # Prints the most specific line of the log $1, without any value of the storage Secret.
    extract_error() {
      local message file
      message=$(grep -m 1 '^ERROR: ' "$1" || grep -m 1 -P 'ERROR ?:|FATAL: +(?! |the database system is)|Failed to' "$1" ||
        tail -n 1 "$1")
      message=$(sed -E 's|^[0-9/ :.-]+||; s/^(P[0-9]+ +)?ERROR ?: +(\[[0-9]+\]: )?//' <<<"$message")
      for file in "$STORAGE_SECRET"/*; do [[ ! -s $file ]] || message=${message//"$(<"$file")"/<redacted>}; done
      echo "${message:-no error message}" | cut -c -350
    }

    load_settings

  snapshot.sh: |
    # A snapshot is an archive of the files that the definition's backup command wrote, named after its time.

    is_leader() { has_leader_label; }
    start_driver_tasks() { :; }
    print_driver_metrics() { :; }

    select_repository() {
      REMOTE=s3:$BUCKET$PREFIX/$1/
      [[ $IS_ENCRYPTED == true ]] || return 0
      RCLONE_CONFIG_CRYPT_PASSWORD=$(rclone obscure - <<<"$PASSPHRASE")
      export RCLONE_CONFIG_CRYPT_TYPE=crypt RCLONE_CONFIG_CRYPT_REMOTE=$REMOTE RCLONE_CONFIG_CRYPT_PASSWORD \
        RCLONE_CONFIG_CRYPT_FILENAME_ENCRYPTION=off
      REMOTE=crypt:
    }

    # The file `format` proves that the passphrase is the one that encrypted the snapshots.
    check_format() {
      [[ $(rclone cat "${REMOTE}format") == snapshot-1 ]] ||
        fail "cannot read the repository: check spec.backup.encrypted and the passphrase in Secret $SECRET_NAME"
    }

    initialize_repository() {
      local files
      files=$(rclone lsf --files-only "s3:$BUCKET$PREFIX/$REPOSITORY")
      [[ -n $files ]] || rclone rcat "${REMOTE}format" <<<snapshot-1
      check_format
    }

    describe_repository() {
      local files
      files=$(rclone lsjson --files-only --no-modtime --no-mimetype "$REMOTE")
      check_format
      jq '{backups: [.[] | select(.Name | test("^[0-9]{8}T[0-9]{6}Z[.]tar[.]gz$")) | (.Name | rtrimstr(".tar.gz")) as $name
        | {$name, type: "snapshot", time: ($name | strptime("%Y%m%dT%H%M%SZ") | todate), bytes: .Size}] | sort_by(.time)}' <<<"$files"
    }

    create_scratch_directory() {
      export KB_BACKUP_DIR=$STATE/scratch/files
      rm -rf "$STATE/scratch"
      mkdir -p "$KB_BACKUP_DIR"
      trap 'rm -rf "$STATE/scratch"' EXIT
    }

    # Runs the definition's command $1.
    run_definition_command() {
      local command
      mapfile -d '' command < <(jq --raw-output0 ".$1[]" "$SETTINGS")
      KB_RSM_LEADER_HOST=$KB_POD_NAME.$KB_CLUSTER_COMP_NAME-headless "${command[@]}" >&2
    }

    create_backup() {
      local name
      create_scratch_directory
      run_definition_command backupCommand
      # Rounded up, so that a snapshot has no write that is later than its name.
      sleep 1
      name=$(date -u +%Y%m%dT%H%M%SZ).tar.gz
      tar -C "$KB_BACKUP_DIR" -czf "$STATE/scratch/$name" .
      rclone copyto "$STATE/scratch/$name" "$REMOTE$name"
    }

    # Keeps the retention period, and the newest snapshot before it.
    expire_backups() {
      local name
      for name in $(jq -r --argjson period "$RETENTION_SECONDS" \
        '[.backups[] | select(.time | fromdate < now - $period)][:-1][].name' "$CATALOG"); do
        rclone deletefile "$REMOTE$name.tar.gz"
      done
    }

    # A restore that was interrupted leaves its marker.
    needs_restore() {
      [[ -e $DATA_DIRECTORY/.restoring || -z $(find "$DATA_DIRECTORY" -name lost+found -prune -o -type f -size +0 -print -quit) ]]
    }

    restore_repository() {
      local catalog name
      catalog=$(describe_repository)
      name=$(jq -r --argjson target "$(date -d "$TARGET_TIME" +%s)" \
        '[.backups[] | select(.time | fromdate <= $target)][-1].name // ""' <<<"$catalog")
      [[ -n $name ]] || fail "no snapshot is from $TARGET_TIME or earlier; the oldest is $(jq -r '.backups[0].time // "missing"' <<<"$catalog")"
      log "restoring the snapshot $name"
      create_scratch_directory
      rclone copyto "$REMOTE$name.tar.gz" "$STATE/scratch/snapshot.tar.gz"
      tar -C "$KB_BACKUP_DIR" -xzf "$STATE/scratch/snapshot.tar.gz"
      touch "$DATA_DIRECTORY/.restoring"
      sync "$DATA_DIRECTORY"
      run_definition_command restoreCommand
      sync -f "$DATA_DIRECTORY"
      rm "$DATA_DIRECTORY/.restoring"
      sync "$DATA_DIRECTORY"
    }

  postgresql.sh: |
    # pgBackRest, declared roles and databases, and PgBouncer. `psql` logs in as the superuser over the local socket.

    readonly SOCKET_DIRECTORY=/run/postgresql
    # How long a WAL segment may wait for the archiver before that is an error.
    readonly ARCHIVE_TIMEOUT_SECONDS=60

    run_sql() { psql -XAtq -v ON_ERROR_STOP=1 -v VERBOSITY=terse -h "$SOCKET_DIRECTORY" -U postgres -d postgres "$@"; }

    is_leader() { has_leader_label && [[ $(run_sql -c 'SELECT pg_is_in_recovery()' 2>/dev/null) == f ]]; }

    start_driver_tasks() {
      start_task apply_declarations "cannot apply spec.roles and spec.databases"
      [[ $IS_BACKUP_ENABLED == false || ! -e $CATALOG ]] || start_task publish_archive_time "WAL archiving is failing"
    }

    count_pending_wal_bytes() {
      run_sql -c "SELECT count(*) * pg_size_bytes(current_setting('wal_segment_size')) FROM pg_ls_archive_statusdir()
        WHERE name ~ '^[0-9A-F]{24}[.]ready'"
    }

    print_driver_metrics() {
      local bytes
      bytes=$(count_pending_wal_bytes) && echo "pennant_backup_pending_wal_bytes $bytes"
    }

    select_repository() {
      REMOTE=s3:$BUCKET$PREFIX/$1
      export PGBACKREST_CONFIG=/dev/null PGBACKREST_STANZA=db PGBACKREST_LOG_LEVEL_FILE=off PGBACKREST_LOG_LEVEL_CONSOLE=off \
        PGBACKREST_LOG_LEVEL_STDERR=warn PGBACKREST_LOCK_PATH=$STATE/pgbackrest PGBACKREST_IO_TIMEOUT=30 \
        PGBACKREST_PG1_PATH=$PGDATA PGBACKREST_PG1_SOCKET_PATH=$SOCKET_DIRECTORY PGBACKREST_PG1_USER=postgres \
        PGBACKREST_COMPRESS_TYPE=zst PGBACKREST_REPO1_TYPE=s3 PGBACKREST_REPO1_PATH=$PREFIX/$1/pgbackrest \
        PGBACKREST_REPO1_S3_ENDPOINT=$ENDPOINT PGBACKREST_REPO1_S3_REGION=$REGION PGBACKREST_REPO1_S3_BUCKET=$BUCKET \
        PGBACKREST_REPO1_S3_KEY=$ACCESS_KEY_ID PGBACKREST_REPO1_S3_KEY_SECRET=$SECRET_ACCESS_KEY
      [[ $IS_PATH_STYLE == false ]] || export PGBACKREST_REPO1_S3_URI_STYLE=path
      [[ $IS_ENCRYPTED == false ]] || export PGBACKREST_REPO1_CIPHER_TYPE=aes-256-cbc PGBACKREST_REPO1_CIPHER_PASS=$PASSPHRASE
      [[ ! -s $STORAGE_SECRET/ca.crt ]] || export PGBACKREST_REPO1_STORAGE_CA_FILE=$STORAGE_SECRET/ca.crt
    }

    # pgBackRest refuses a repository that has another system identifier, here and for each WAL segment.
    initialize_repository() {
      local output
      output=$(pgbackrest stanza-create 2>&1) && return
      # pgBackRest's own message for this quotes the undecryptable bytes.
      [[ ! $output =~ CryptoError|FormatError ]] ||
        fail "cannot read the repository: check spec.backup.encrypted and the passphrase in Secret $SECRET_NAME"
      [[ ! $output =~ NoSuchBucket ]] || fail "the bucket $BUCKET does not exist at $ENDPOINT"
      echo "$output" >&2
      return 1
    }

    # Runs recovery.py on the repository's backups, WAL segments and markers.
    run_recovery_command() {
      local info markers segments
      info=$(pgbackrest info --output=json)
      markers=$(rclone cat "$REMOTE/archived-until")
      segments=$(rclone lsf --recursive --files-only --fast-list "$REMOTE/pgbackrest/archive")
      python3 -B /etc/pennant/recovery.py <(echo "$info") <(echo "$markers") <(echo "$segments") "$@"
    }

    describe_repository() { run_recovery_command describe; }

    create_backup() {
      local type
      type=$(jq -r --argjson period "$((FULL_BACKUP_SECONDS < RETENTION_SECONDS ? FULL_BACKUP_SECONDS : RETENTION_SECONDS))" \
        'if any(.backups[]; .type == "full" and (.time | fromdate) > now - $period) then "incr" else "full" end' "$CATALOG")
      pgbackrest backup --type="$type" --start-fast --repo1-bundle --repo1-block --no-expire-auto --repo1-retention-full=9999999
    }

    # Keeps the full backups of the retention period and the one before it, with their incremental backups and WAL.
    expire_backups() {
      local count
      count=$(jq --argjson period "$RETENTION_SECONDS" \
        '[.backups[] | select(.type == "full" and (.time | fromdate) >= now - $period)] | length + 1' "$CATALOG")
      pgbackrest expire --repo1-retention-full="$count"
    }

    # Recovery to a time needs a later commit in the archive. So this commits a heartbeat, waits until its segment is archived,
    # and stores a marker with its time. While no other transaction completes, only the marker's `until` advances.
    publish_archive_time() {
      local heartbeat=$TASKS/heartbeat.json published=$TASKS/published.json marker="" idle_until
      configure_storage
      select_repository "$REPOSITORY"
      if [[ -e $published && ! -e $heartbeat ]] &&
        jq -e --slurpfile catalog "$CATALOG" '.commitTime >= ($catalog[0].backups[-1].time | if . then fromdate else 0 end)' "$published" >/dev/null; then
        jq -e --argjson period "$ARCHIVE_SECONDS" 'now - .until >= $period' "$published" >/dev/null || return 0
        idle_until=$(run_sql -v "next_xid=$(jq '.nextXid // 0' "$published")" <<<"SELECT extract(epoch FROM statement_timestamp())
          WHERE pg_snapshot_xmax(pg_current_snapshot())::text = :'next_xid'")
        [[ -z $idle_until ]] || marker=$(jq -c --argjson until "$idle_until" '. + {$until}' "$published")
      fi
      if [[ -z $marker ]]; then
        [[ -e $heartbeat ]] || commit_heartbeat "$heartbeat"
        wait_for_archiver "$heartbeat" || return 0
        marker=$(<"$heartbeat")
      fi
      rclone rcat "$REMOTE/archived-until/$(jq -r '.segment[:8]' <<<"$marker").json" <<<"$marker"
      # The first marker of a leader shows whether the archive has a gap after the last backup.
      [[ -e $published ]] || touch "$TASKS/catalog-outdated"
      write_file "$published" <<<"$marker"
      rm -f "$heartbeat"
    }

    # `nextXid` is set only if no older transaction is open, because its commit would not change the snapshot's xmax.
    commit_heartbeat() {
      local heartbeat
      heartbeat=$(run_sql <<'SQL'
    SET synchronous_commit = local;
    SELECT extract(epoch FROM statement_timestamp()) AS time, pg_current_xact_id() AS xid,
      pg_snapshot_xmin(pg_current_snapshot()) AS xmin \gset
    SELECT json_build_object('commitTime', :time, 'until', :time, 'nextXid', CASE WHEN :xid = :xmin THEN :xid::bigint + 1 END,
      'segment', pg_walfile_name(pg_switch_wal() - 1), 'segmentBytes', pg_size_bytes(current_setting('wal_segment_size')));
    SQL
      )
      write_file "$1" <<<"$heartbeat"
    }

    # Returns 1 if the segment of the heartbeat $1 is not archived yet, and exits if it is overdue.
    wait_for_archiver() {
      local segment age cause="the archiver has not completed a segment" delay
      segment=$(jq -r .segment "$1")
      for delay in 1 1 1 0; do
        [[ $(run_sql -v "segment=$segment" <<<"SELECT NOT EXISTS (SELECT FROM pg_ls_archive_statusdir()
          WHERE name LIKE '%.ready' AND left(name, 24) COLLATE \"C\" <= :'segment')") != t ]] || return 0
        sleep $delay
      done
      age=$(jq 'now - .commitTime | floor' "$1")
      ((age >= ARCHIVE_TIMEOUT_SECONDS)) || return 1
      ! grep -qs ERROR "$STATE/archive-wal.log" || cause=$(extract_error "$STATE/archive-wal.log")
      fail "$(($(count_pending_wal_bytes) >> 20)) MiB of WAL is waiting: $cause"
    }

    # The other pods copy pod 0.
    needs_restore() {
      [[ $KB_POD_NAME == *-0 && ! -e $PGDATA/PG_VERSION ]] && ! pg_isready -q -t 3 -h "$KB_CLUSTER_COMP_NAME"
    }

    # PGDATA appears only after recovery has succeeded, so that Patroni never starts on a partial restore.
    restore_repository() {
      local staging=$PGDATA.restore plan BACKUP_SET RECOVERY_TARGET
      rm -rf "$staging"
      plan=$(run_recovery_command plan "$TARGET_TIME" "$ALLOW_EARLIER" "$(postgres --version | sed -E 's/^[^0-9]*([0-9]+).*/\1/')" \
        "$(df -B1 --output=avail "$DATA_DIRECTORY" | tail -n 1)")
      read -r BACKUP_SET RECOVERY_TARGET <<<"$plan"
      log "restoring the backup $BACKUP_SET and replaying WAL to ${RECOVERY_TARGET:-the end of the archive}"
      mkdir -m 0700 "$staging"
      export PGBACKREST_PG1_PATH=$staging
      # PostgreSQL takes any exit code below 126 for the end of the archive, so a storage error would truncate the restore.
      # shellcheck disable=SC2016
      pgbackrest restore --set="$BACKUP_SET" \
        --recovery-option='restore_command=pgbackrest archive-get %f "%p" || exit $(($? > 1 ? 255 : 1))' \
        ${RECOVERY_TARGET:+--type=time --target-action=promote "--target=$RECOVERY_TARGET"}
      replay_wal "$staging"
      sed -Ei '/^(# Recovery settings|restore_command|recovery_target)/d' "$staging/postgresql.auto.conf"
      # Patroni would take the source's configuration from this file.
      rm -f "$staging/patroni.dynamic.json"
      sync -f "$staging"
      mv -T "$staging" "$PGDATA"
      sync "$DATA_DIRECTORY"
    }

    # Runs a server that accepts no TCP connection and archives nothing, until it has been promoted.
    replay_wal() {
      local server_pid history_file
      echo "local all all trust" >"$STATE/pg_hba.conf"
      LC_ALL=C pg_controldata "$1" | sed -En 's/^max_connections setting: */max_connections = /p
        s/^max_prepared_xacts setting: */max_prepared_transactions = /p
        s/^max_locks_per_xact setting: */max_locks_per_transaction = /p' >"$STATE/postgresql.conf"
      postgres -D "$1" --config-file="$STATE/postgresql.conf" --hba-file="$STATE/pg_hba.conf" --ident-file=/dev/null \
        --listen-addresses= --unix-socket-directories="$SOCKET_DIRECTORY" --hot-standby=off --archive-mode=off \
        --wal-log-hints=on --shared-buffers=64MB >&2 &
      server_pid=$!
      until pg_isready -q -h "$SOCKET_DIRECTORY" && [[ $(run_sql -c 'SELECT pg_is_in_recovery()') == f ]]; do
        kill -0 $server_pid 2>/dev/null || exit 1
        sleep 1
      done
      kill -INT $server_pid
      wait $server_pid
      # The new database's own archive needs the history of its timeline.
      for history_file in "$1"/pg_wal/*.history; do
        rm -f "$1/pg_wal/archive_status/${history_file##*/}.done"
        touch "$1/pg_wal/archive_status/${history_file##*/}.ready"
      done
    }

    apply_declarations() {
      local verifiers checksum name
      checksum=$(cat "$SETTINGS" /etc/pennant-roles/* | sha256sum)
      [[ ! -e $TASKS/declarations-applied || $(<"$TASKS/declarations-applied") != "$checksum" ]] || return 0
      verifiers=$(python3 -B /etc/pennant/scram.py /etc/pennant-roles)
      DECLARED_ROLES=$(jq -c --slurpfile settings "$SETTINGS" \
        '. as $verifiers | $settings[0].roles | map(.password = $verifiers[.name])' <<<"$verifiers")
      DECLARED_DATABASES=$(jq -c .databases "$SETTINGS")
      export DECLARED_ROLES DECLARED_DATABASES
      run_sql -f /etc/pennant/declarations.sql
      for name in $(jq -r '.[] | select(.extensions != []) | .name' <<<"$DECLARED_DATABASES"); do
        run_sql -d "$name" -v "extensions=$(jq -c --arg name "$name" '.[] | select(.name == $name).extensions' <<<"$DECLARED_DATABASES")" \
          <<<"SELECT pg_catalog.format('CREATE EXTENSION IF NOT EXISTS %I CASCADE', name)
            FROM pg_catalog.json_array_elements_text(:'extensions') AS name \\gexec"
      done
      write_file "$TASKS/declarations-applied" <<<"$checksum"
    }

    # Clients' queries go to the leader Service, so a client connection to any pod's pooler survives a switchover.
    # Password verifiers are read from this pod's server.
    write_pooler_config() {
      jq -r --arg socket "$SOCKET_DIRECTORY" --arg state "$STATE" '"[databases]
    pgbouncer_auth = host=\($socket) dbname=postgres pool_size=2
    * = host=\(env.KB_CLUSTER_COMP_NAME)
    [pgbouncer]
    listen_addr = *
    listen_port = 6432
    unix_socket_dir =
    pool_mode = \(.pooler.mode | ascii_downcase)
    default_pool_size = \(.pooler.poolSize)
    max_client_conn = \(.pooler.maxClientConnections)
    server_login_retry = 1
    server_connect_timeout = 5
    tcp_user_timeout = 15000
    log_connections = 0
    log_disconnections = 0
    log_stats = 0
    ignore_startup_parameters = extra_float_digits
    auth_type = scram-sha-256
    auth_file = \($state)/pgbouncer.users
    auth_user = postgres
    auth_dbname = pgbouncer_auth
    auth_query = SELECT rolname, CASE WHEN rolvaliduntil < now() THEN NULL ELSE rolpassword END FROM pg_catalog.pg_authid WHERE rolname = $1 AND rolcanlogin AND NOT rolsuper AND NOT rolreplication
    client_tls_sslmode = \(if .requiresTls then "require" else "allow" end)
    client_tls_cert_file = /etc/pki/tls/tls.crt
    client_tls_key_file = /etc/pki/tls/tls.key
    server_tls_sslmode = require"' "$SETTINGS" | write_file "$STATE/pgbouncer.ini"
    }

    run_pooler() {
      local checksum
      # No client knows this password, so none can log in as auth_user.
      (umask 077 && echo "\"postgres\" \"$(</proc/sys/kernel/random/uuid)\"" >"$STATE/pgbouncer.users")
      checksum=$(sha256sum "$SETTINGS")
      write_pooler_config
      while sleep 5; do
        [[ $(sha256sum "$SETTINGS") != "$checksum" ]] && checksum=$(sha256sum "$SETTINGS") &&
          jq -e .pooler "$SETTINGS" >/dev/null && write_pooler_config && kill -HUP $$
      done &
      /usr/sbin/pgbouncer "$STATE/pgbouncer.ini" &
      # SIGINT ends the pooler once the open transactions have; SIGTERM would wait for idle clients too.
      trap 'kill -INT $!' TERM
      trap 'kill -HUP $!' HUP
      while kill -0 $! 2>/dev/null; do wait $! || true; done
    }

  archive-wal: |
    #!/bin/bash
    # PostgreSQL's archive_command. This file is rendered only while backups are enabled.
    exec 2>/run/pennant/archive-wal.new
    # shellcheck disable=SC2154 # The trap assigns it.
    trap 'status=$?; cat /run/pennant/archive-wal.new; mv /run/pennant/archive-wal.{new,log}; exit $status' EXIT
    source /etc/pennant/common.sh
    source /etc/pennant/postgresql.sh
    configure_storage
    select_repository "$REPOSITORY"
    pgbackrest archive-push "$1"

  recovery.py: |
    """Computes the times that a pgBackRest repository can be restored to.

    usage: recovery.py INFO MARKERS SEGMENTS describe
           recovery.py INFO MARKERS SEGMENTS plan TIME ALLOW_EARLIER MAJOR_VERSION AVAILABLE_BYTES
    """

    import json
    import re
    import sys
    from datetime import UTC, datetime
    from pathlib import Path
    from typing import Any, NoReturn

    type JsonObject = dict[str, Any]


    def fail(message: str) -> NoReturn:
        sys.exit(f"ERROR: {message}")


    def format_time(seconds: float) -> str:
        return datetime.fromtimestamp(int(seconds), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


    def get_consistent_time(backup: JsonObject) -> int:
        """pgBackRest truncates the stop time to a second."""
        return int(backup["timestamp"]["stop"]) + 1


    class Repository:
        def __init__(self, info: str, markers: str, segments: str) -> None:
            (self.stanza,) = json.loads(info, strict=False)  # An error can quote undecryptable bytes.
            status = self.stanza["repo"][0]["status"]
            if status["code"] == 99:
                is_cipher_error = re.search("CryptoError|FormatError", status["message"])
                hint = "check spec.backup.encrypted and the passphrase" if is_cipher_error else status["message"]
                fail(f"cannot read the repository: {hint}")
            self.backups: list[JsonObject] = self.stanza["backup"]
            # One marker for each timeline, the newest first.
            self.markers = sorted(map(json.loads, markers.splitlines()), key=lambda item: item["segment"], reverse=True)
            self.segments_per_id = 2**32 // (self.markers[0]["segmentBytes"] if self.markers else 2**24)
            numbers = {self.parse_segment_number(name) for name in re.findall(r"/([0-9A-F]{24})-", segments)}
            # The last segment before the next gap, for each segment.
            self.contiguous_ends: dict[int, int] = {}
            for number in sorted(numbers, reverse=True):
                self.contiguous_ends[number] = self.contiguous_ends.get(number + 1, number)

        def parse_segment_number(self, name: str) -> int:
            return int(int(name[8:16], 16) * self.segments_per_id + int(name[16:24], 16))

        def list_later_markers(self, backup: JsonObject) -> list[JsonObject]:
            return [marker for marker in self.markers if marker["commitTime"] >= get_consistent_time(backup)]

        def find_reachable_marker(self, backup: JsonObject) -> JsonObject | None:
            """Returns the newest marker after `backup` that no gap in the archive separates from it."""
            end = self.contiguous_ends.get(self.parse_segment_number(backup["archive"]["start"]), -1)
            markers = self.list_later_markers(backup)
            return next((marker for marker in markers if self.parse_segment_number(marker["segment"]) <= end), None)

        def list_ranges(self) -> list[JsonObject]:
            ranges: list[JsonObject] = []
            for backup in self.backups:
                if marker := self.find_reachable_marker(backup):
                    start, end = format_time(get_consistent_time(backup)), format_time(marker["until"])
                    if ranges and start <= ranges[-1]["end"]:
                        ranges[-1]["end"] = max(ranges[-1]["end"], end)
                    else:
                        ranges.append({"start": start, "end": end})
            return ranges

        def has_gap_after_last_backup(self) -> bool:
            markers = self.list_later_markers(self.backups[-1]) if self.backups else []
            return bool(markers) and markers[0] != self.find_reachable_marker(self.backups[-1])

        def describe_backups(self) -> JsonObject:
            backups = [
                {
                    "name": backup["label"],
                    "type": backup["type"],
                    "time": format_time(get_consistent_time(backup)),
                    "bytes": backup["info"]["repository"]["delta"],
                }
                for backup in self.backups
            ]
            return {"backups": backups, "ranges": self.list_ranges(), "needsBackup": self.has_gap_after_last_backup()}

        def select_backup(self, target: datetime, allow_earlier: bool) -> tuple[JsonObject, str]:
            """Returns a backup and the recovery target, which is empty for the end of the archive."""
            candidates = [backup for backup in self.backups if get_consistent_time(backup) <= target.timestamp()]
            for backup in reversed(candidates):
                marker = self.find_reachable_marker(backup)
                if marker and target.timestamp() <= marker["until"]:
                    # No transaction completed between the heartbeat and `until`.
                    heartbeat_time = datetime.fromtimestamp(marker["commitTime"], UTC)
                    return backup, min(target, heartbeat_time).isoformat(" ")
            if allow_earlier and candidates and all(marker["until"] < target.timestamp() for marker in self.markers):
                return candidates[-1], ""
            ranges = ", ".join(f"{item['start']} to {item['end']}" for item in self.list_ranges())
            fail(f"{format_time(target.timestamp())} is not in a recoverable range: {ranges or 'there is none'}")

        def plan_restore(self, time: str, allow_earlier: str, major_version: str, available_bytes: str) -> str:
            backup, target = self.select_backup(datetime.fromisoformat(time), allow_earlier == "true")
            (version,) = (item["version"] for item in self.stanza["db"] if item["id"] == backup["database"]["id"])
            if version != major_version:
                fail(f"the backup is of PostgreSQL {version}, and this database runs PostgreSQL {major_version}")
            if (size := backup["info"]["size"]) > int(available_bytes):
                fail(f"the backup has {size >> 20} MiB, and the volume has {int(available_bytes) >> 20} MiB available")
            return f"{backup['label']} {target}"


    if __name__ == "__main__":
        repository = Repository(*(Path(path).read_text(errors="replace").strip() for path in sys.argv[1:4]))
        if sys.argv[4] == "describe":
            print(json.dumps(repository.describe_backups()))
        else:
            print(repository.plan_restore(*sys.argv[5:]))

  scram.py: |
    """Prints the SCRAM verifier of each password file in a directory, as a JSON object by role.

    The salt depends only on the database and the role. With a new salt at each promotion, PgBouncer could not open server
    connections for the clients that it has.
    """

    import base64
    import hashlib
    import hmac
    import json
    import os
    import sys
    from pathlib import Path


    def compute_verifier(role: str, password: bytes) -> str:
        salt = hashlib.sha256(f"{os.environ['KB_CLUSTER_UID_POSTFIX_8']}/{role}".encode()).digest()[:16]
        key = hashlib.pbkdf2_hmac("sha256", password, salt, 4096)
        stored_key = hashlib.sha256(hmac.digest(key, b"Client Key", "sha256")).digest()
        fields = (salt, stored_key, hmac.digest(key, b"Server Key", "sha256"))
        return "SCRAM-SHA-256$4096:{}${}:{}".format(*(base64.b64encode(field).decode() for field in fields))


    print(json.dumps({file.name: compute_verifier(file.name, file.read_bytes()) for file in Path(sys.argv[1]).glob("[a-z]*")}))

  declarations.sql: |
    -- Applies spec.roles and spec.databases. It drops nothing.
    SET log_statement = none;
    SET log_min_duration_statement = -1;
    SET log_min_error_statement = panic;
    SET client_min_messages = warning;
    SET search_path = pg_catalog;
    \getenv roles DECLARED_ROLES
    \getenv databases DECLARED_DATABASES
    \set marker 'Declared in spec.roles'

    BEGIN;
    CREATE TEMPORARY VIEW declared AS SELECT * FROM jsonb_to_recordset(:'roles')
      AS role(name text, login boolean, "createDatabase" boolean, "connectionLimit" integer, "memberOf" jsonb, password text);
    SELECT format('CREATE ROLE %I', name) FROM declared WHERE name NOT IN (SELECT rolname FROM pg_roles) \gexec
    -- A password is null until the kubelet has updated the Secret's volume.
    SELECT format('ALTER ROLE %I %sLOGIN %sCREATEDB CONNECTION LIMIT %s %s', name, CASE WHEN NOT login THEN 'NO' END,
        CASE WHEN NOT "createDatabase" THEN 'NO' END, "connectionLimit", 'PASSWORD ' || quote_literal(password)),
      format('COMMENT ON ROLE %I IS %L', name, :'marker')
      FROM declared \gexec
    SELECT format('REVOKE %I FROM %I', parent.rolname, name)
      FROM declared, pg_roles AS parent, pg_auth_members
      WHERE member = quote_ident(name)::regrole AND roleid = parent.oid AND grantor = quote_ident(current_user)::regrole
        AND NOT "memberOf" ? parent.rolname \gexec
    SELECT format('GRANT %I TO %I', parent, name) FROM declared, jsonb_array_elements_text("memberOf") AS parent \gexec
    SELECT format('ALTER ROLE %I NOLOGIN PASSWORD NULL', rolname), format('COMMENT ON ROLE %I IS NULL', rolname)
      FROM pg_roles WHERE shobj_description(oid, 'pg_authid') = :'marker' AND rolname NOT IN (SELECT name FROM declared) \gexec
    COMMIT;

    SELECT format('CREATE DATABASE %I OWNER %I', name, owner) FROM jsonb_to_recordset(:'databases') AS item(name text, owner text)
      WHERE name NOT IN (SELECT datname FROM pg_database) \gexec
    SELECT format('ALTER DATABASE %I OWNER TO %I', name, owner) FROM jsonb_to_recordset(:'databases') AS item(name text, owner text) \gexec
