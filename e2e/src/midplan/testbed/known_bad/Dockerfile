# The test image is the controller's image with the known-bad controllers added. Never deploy it.
# The build context is this folder. The testbed builds the image when an experiment needs it.
FROM midplan-controller:dev
COPY --chown=65532:65532 . /app/midplan/testbed/known_bad
# This import fails the build if the known-bad controllers need a module that the image lacks.
RUN python3 -B -c "import midplan.testbed.known_bad.controllers"
