name: torchmemlint
description: Find what wastes or leaks memory in PyTorch code, and upload the findings to code scanning.
branding:
  icon: cpu
  color: orange

inputs:
  paths:
    description: Files and folders to check, separated by spaces or, if a name has spaces, one on each line.
    default: .
  args:
    description: Further options for `torchmemlint check`, separated by spaces.
    default: ""
  fail-on:
    description: The lowest level that fails the job (error, warning or note), or never. By default, the project's setting.
    default: ""
  upload:
    description: Whether to upload the SARIF file, which needs the security-events write permission.
    default: "true"
  category:
    description: The code scanning category, to tell several runs on one commit apart.
    default: torchmemlint

outputs:
  sarif-file:
    description: The path of the SARIF file.
    value: ${{ steps.check.outputs.sarif-file }}
  exit-code:
    description: The exit code of `torchmemlint check`.
    value: ${{ steps.check.outputs.exit-code }}

# Inputs reach the scripts as environment variables only, so the shell never reads them as code.
# The job's own Python stays as it is. Ours finds its shared library by itself only on a hosted runner, so the steps that
# start it set LD_LIBRARY_PATH, for containers and self-hosted runners.
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.13"
        update-environment: false

    - id: install
      name: Install torchmemlint
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/*}/../lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        environment="$RUNNER_TEMP/torchmemlint-environment"
        "$PYTHON" -I -m venv "$environment"
        scripts="$environment/bin"
        [ -d "$scripts" ] || scripts="$environment/Scripts"
        "$scripts/python" -I -m pip install --quiet --no-compile --disable-pip-version-check "$GITHUB_ACTION_PATH"
        echo "command=$scripts/torchmemlint" >> "$GITHUB_OUTPUT"

    - id: check
      name: Check
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        COMMAND: ${{ steps.install.outputs.command }}
        PATHS: ${{ inputs.paths }}
        ARGS: ${{ inputs.args }}
        FAIL_ON: ${{ inputs.fail-on }}
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/*}/../lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        read -r -d '' -a arguments <<< "$ARGS" || true
        case "$FAIL_ON" in
          "") ;;
          never) arguments+=(--exit-zero) ;;
          *) arguments+=("--fail-on=$FAIL_ON") ;;
        esac
        arguments+=(--)
        while IFS= read -r line; do
          if [ -e "$line" ]; then
            arguments+=("$line")
          else
            read -r -a words <<< "$line"
            arguments+=("${words[@]}")
          fi
        done <<< "$PATHS"

        sarif="$(mktemp -d "$RUNNER_TEMP/torchmemlint-XXXXXX")/torchmemlint.sarif"
        code=0
        "$COMMAND" check --format sarif --output "$sarif" "${arguments[@]}" || code=$?
        echo "exit-code=$code" >> "$GITHUB_OUTPUT"
        if [ -s "$sarif" ]; then
          echo "sarif-file=$sarif" >> "$GITHUB_OUTPUT"
          # For the log; the cache makes this second run quick.
          "$COMMAND" check --format text --output - "${arguments[@]}" || true
        fi

    - name: Upload to code scanning
      if: inputs.upload == 'true' && steps.check.outputs.sarif-file != ''
      uses: github/codeql-action/upload-sarif@v4
      with:
        sarif_file: ${{ steps.check.outputs.sarif-file }}
        category: ${{ inputs.category }}

    - id: conclude
      name: Fail on findings
      shell: bash
      env:
        CODE: ${{ steps.check.outputs.exit-code }}
      run: exit "$CODE"
