"""A supervisor in one process, and front ends in others.

front end's process                          supervisor's process
  RemoteTracker ------ requests ------>        FrontendSession, one for each front end
                <----- outputs --------          RequestTracker, Supervisor, TrainingControl
  SupervisorClient --- calls --------->
                   <-- state ----------
"""
