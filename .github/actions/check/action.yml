name: Check devices
description: Installs torch and Crosscheck in a fresh environment, runs the matrix, and uploads the results.

inputs:
  machine:
    description: The name in the history. The torch channel is added to it.
    required: true
  torch:
    description: stable or nightly
    required: true
  build:
    description: PyTorch's name for the build, such as cpu or cu130
    default: cpu
  devices:
    description: Comma-separated
    required: true
  may-be-absent:
    description: If true, a device that is unavailable does not fail this job. The history still notices one that goes.
    default: "false"

runs:
  using: composite
  steps:
    - name: Install
      shell: bash
      env:
        TORCH: ${{ inputs.torch }}
        BUILD: ${{ inputs.build }}
        DEVICES: ${{ inputs.devices }}
      run: |
        python3 -m venv --clear "$RUNNER_TEMP/venv"
        pip="$RUNNER_TEMP/venv/bin/pip"
        if [ "$TORCH" = nightly ]; then
          index="${TORCH_INDEX:?Set the repository variable CROSSCHECK_TORCH_INDEX, as docs/nightly.md says}"
          "$pip" install --pre torch --index-url "$index/nightly/$BUILD"
        else
          "$pip" install torch ${TORCH_INDEX:+--index-url "$TORCH_INDEX/$BUILD"}
        fi
        case "$DEVICES" in
          *opencl*) "$pip" install ".[opencl]" ;;
          *) "$pip" install . ;;
        esac

    - name: Run
      shell: bash
      env:
        MACHINE: ${{ inputs.machine }}-${{ inputs.torch }}
        DEVICES: ${{ inputs.devices }}
        MAY_BE_ABSENT: ${{ inputs.may-be-absent }}
      run: |
        status=0
        "$RUNNER_TEMP/venv/bin/crosscheck" run --machine "$MACHINE" --device "$DEVICES" \
          --checks layers,tokens,speed,ops --full --out "$RUNNER_TEMP/results" || status=$?
        if [ "$status" = 3 ] && [ "$MAY_BE_ABSENT" = true ]; then
          echo "::warning::Not every device of $MACHINE could be checked."
          status=0
        fi
        exit "$status"

    - name: Upload
      if: always()
      uses: actions/upload-artifact@v6
      with:
        name: results-${{ inputs.machine }}-${{ inputs.torch }}
        path: ${{ runner.temp }}/results
        overwrite: true
