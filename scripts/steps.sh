# Sourced by the other scripts. `step NAME COMMAND...` goes on past a failure; `summarise` prints a table and fails
# if any step did.
step_rows=()
step_failures=0

record_step() {
  local verdict=$1 seconds=$2 name=$3
  [ "$verdict" = passed ] || step_failures=$((step_failures + 1))
  step_rows+=("$(printf '%-7s %4d s  %s' "$verdict" "$seconds" "$name")")
}

step() {
  local name=$1 start=$SECONDS verdict=passed
  shift
  printf '\n=== %s\n' "$name"
  "$@" || verdict=$([ $? = 124 ] && echo TIMEOUT || echo FAILED)
  record_step "$verdict" $((SECONDS - start)) "$name"
}

summarise() {
  printf '\n'
  printf '%s\n' "${step_rows[@]}"
  printf '%-7s %4d s\n' total "$SECONDS"
  [ "$step_failures" -eq 0 ]
}
