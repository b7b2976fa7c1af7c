"""What of a script may reach OpenDSS. Whatever is not named here is refused.

What is allowed changes only the circuit in memory: it opens no file and runs no code. What is
skipped has no bearing on the circuit's steady state. The names are those of DSS C-API 0.14.5.
"""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These take their arguments as they come. `Script` rewrites or carries out those that it names.
COMMANDS = _words("""
    _docontrolactions _initsnap _samplecontrols _solvedirect _solvenocontrol _solvepflow buildy
    calcvoltagebases capacity close disable enable init interpolate makebuslist makeposseq next open
    reconductor reduce remove reprocessbuses reset rotate select setbusxy setkvbase setloadandgenkv
    updatestorage
""")
SKIPPED_COMMANDS = _words("""
    // _showcontrolqueue abort about addbusmarker alignfile allpceatbus allpdeatbus calcincmatrix
    calcincmatrix_o calclaplacian cktlosses classes cleanup clearbusmarkers clone closedi comhelp
    comparecases connect currents cvrtloadshapes di_plot disconnect distribute dump export
    exportoverloads exportvviolations fileedit finishtimestep formedit get giscoords help losses
    newactor nodediff nodelist panel phaselosses plot powers pstcalc puvoltages quit
    refine_buslevels relcalc rephase sample save seqcurrents seqpowers seqvoltages show summary top
    totalpowers totals userclasses variable varnames varvalues vdiff visualize voltages wait
    yearlycurves ysc zsc zsc012 zsc10 zscrefresh
""")

OPTIONS = _words("""
    %growth %mean %normal %stddev algorithm allocationfactors allowduplicates basefrequency bus
    cfactors circuit cktmodel class controlmode defaultbasefrequency defaultdaily defaultyearly
    earthmodel element emergvmaxpu emergvminpu frequency genmult h hour keeplist keepload ldcurve
    loadmodel loadmult loadshapeclass longlinecorrection maxcontroliter maxiterations miniterations
    mode neglectloady normvmaxpu normvminpu numallociterations number object pricecurve pricesignal
    random reduceoption seasonrating seasonsignal sec stepsize terminal time tolerance type
    voltagebases year zmag zonelock
""")
SKIPPED_OPTIONS = re.compile(
    "mark.*|.*marker(code|size)|activeactor|actorprogress|addtype|autobuslist|capkvar|casename"
    "|concatenatereports|cpu|daisysize|demandinterval|diverbose|dssvisualizationtool|editor"
    "|eventlogdefault|genkw|genpf|harmonics|linetypes|log|lossregs|lossweight|nodewidth|numactors"
    "|numanodes|numcores|numcpus|overloadreport|parallel|processtime|querylog|recorder"
    "|registryupdate|sampleenergymeters|showexport|showreports|steptime|totaltime|tracecontrol"
    "|trapezoidal|ueregs|ueweight|voltexceptionreport"
)

# A property of one of these classes may name a file of numbers, which OpenDSS reads.
CURVES = _words("growthshape loadshape priceshape spectrum tcc_curve tshape xycurve")
DATA_FILES = _words("csvfile dblfile pqcsvfile sngfile")
# The first letters of the actions that are carried out. The others save files, or take samples.
ACTIONS = {"loadshape": "n", "energymeter": "ar"} | dict.fromkeys(
    ("fuse", "recloser", "relay", "swtcontrol"), "oct"
)
# Without memory mapping a shape has the same values, and OpenDSS will then hand them over.
SKIPPED_PROPERTIES = _words(
    "action debugtrace dynadata dynamiceq dynout memorymapping shaftdata userdata"
)
# OpenDSS sizes its arrays by these, and crashes on too few or too many.
COUNTS = {"windings": range(2, 101), "nphases": range(101)} | dict.fromkeys(
    ("phases", "nconds", "numsteps"), range(1, 101)
)
PROPERTIES = _words("""
    %charge %cutin %cutout %discharge %effcharge %effdischarge %error %fuel %idlingkvar %idlingkw
    %imag %kwband %kwbandlow %kwrated %loadloss %mag %mean %noloadloss %pminkvarmax %pminnovars
    %pmpp %r %r1 %r2 %ratecharge %ratekw %reserve %rs %seriesrl %stddev %stored %x 3phaselosses
    46%pickup 46baseamps 46isqt 47%pickup activepchangetolerance allocationfactor amplimit
    amplimitgain amps angle argrahiv argralowv avgwindowlen b0 b1 balanced band bank basefreq basekv
    basemva bp1 bp2 breakertime bus bus1 bus2 buses bush busnh busnx busx c c0 c1 c_array caidi
    capacitor capradius cfactor chargetrigger class clear climit cmatrix cncable cncables cogen
    combimode cond conn conns controlmode controlmodel controlsignal core ctphase ctprim ctratio cuf
    currents custinterrupts cvrcurve cvrvars cvrwatts d d0 daily dbvmax dbvmin deadtime delay
    delayoff deltadirection deltap_factor deltaq_factor derlist diacable diains diam diashield
    diastrand dischargetrigger dispfactor dispmode dispvalue distreverse doc_delayinner
    doc_p1blocking doc_phasecurveinner doc_phasetripinner doc_tdphaseinner doc_tiltanglehigh
    doc_tiltanglelow doc_tripsettinghigh doc_tripsettinglow doc_tripsettingmag domain duty dutystart
    dynreacavgwindowlen earthmodel ee effcurve element elementlist emergamps emerghkva en enabled
    epsr eventlog expression faultrate filter flrise forceon frequency fsample fuelkwh fusecurve
    genlist geometry gmatrix gmrac gmrstrand gmrunits groundcurve grounddelayed groundfast
    groundinst groundtrip growth h harm harmonic hour hsrise hysteresis_offset iacmax idcmax imaxpu
    inhibittime inslayer int_duration int_rate interpolation interval inversetime irmstau irradiance
    isc1 isc3 k kp kron kv kva kvac kvaemerg kvanormal kvar kvarlimit kvarmax kvarmaxabs kvars kvas
    kvbase kvdc kvll1 kvll2 kvs kw kwactual kwband kwbandlow kwh kwhactual kwhdays kwhrated
    kwhstored kwhtotal kwlimit kwneed kwrated kws kwtarget kwtargetlow kwthreshold kwtotal lat1 lat2
    lcurve ldc_z leadlag length like limitcurrent linecode linelosses linetype lmh localcontrollist
    localcontrolweights localonly lock lon1 lon2 losscurve losses lpftau m m0 mask maxkvar maxslip
    maxtap maxtapchange mean mground minamps minkvar mintap minterval mmax mmin mode modecharge
    modedischarge model monbus monbusesvbase monitoredobj monitoredterm monphase monvoltagecalc
    mphase mult mva mvasc1 mvasc3 n nconds ndc neutral normal normamps normhkva nphases npts numcust
    numfast numharm numsteps numtaps nvariables offsetting onsetting ontime option overtrip
    overvoltcurve p-tcurve pacref parallel pbase pctminkvar pctperm peakcurrent pf pfpriority
    phasecurve phasedelayed phasefast phaseinst phases phasetrip phasevoltagereport pitol pmax pmpp
    pmult points ppct ppm_antifloat ppolar prated preferq price ptphase ptratio pu purr purs puxharm
    puxm puxr puxs puz0 puz1 puz2 puzideal pvfactor pvsystemlist pvsystemweights qacref qbase qbias
    qmax qmaxlag qmaxlead qmult r r0 r1 r2 rac radius radunits ratedcurrent rateofchangemode ratings
    rcurve rdc rdcohms recloseintervals reduce refkv refkv2 refreactivepower refuel relweight
    remoteptratio repair reset resetlevel residual rev_z revband revdelay reversible revneutral revr
    revthreshold revvreg revx rg rho risefalllimit rmatrix rmsmode rneut rp rstrand runits safemode
    safevoltage saidi saifi saifikw scantype seasons seasontargets seasontargetslow seqlosses
    sequence shots sinterval slip slipoption slope spacing spectrum state states status stddev
    storagelist storageweights sub subname switch switchedobj switchedterm t_array tap tapdelay
    tapelap tapelayer tapnum taps tapwinding tdaily tdgrdelayed tdgrfast tdground tdn tdphase
    tdphdelayed tdphfast tduty temp temperature temporary terminal tflat thermal timechargetrig
    timechargetrigger timedischargetrigger tol1 transformer tresponse tscable tscables tup tyearly
    type undertrip undervoltcurve units upfclist useactual usefuel vacref var varchangetolerance
    varcurve varfollowinverter variable varidx varnames vbaselosses vbus vdcref vhlimit vipolar
    vlimit vllimit vlowpu vmax vmaxpu vmin vminemerg vminnorm vminpu voltage_curvex_ref
    voltagechangetolerance voltoverride volts voltwatt_curve voltwattch_curve voltwattyaxis vpqmax
    vpu vrated vreg vregmax vregmin vregtau vrmstau vscmode vsetpoint vv_refreactivepower vvc_curve1
    wattpf_curve wattpriority wattvar_curve wdg wdgcurrents weight weights winding windings wire
    wires x x0 x0r0 x1 x12 x13 x1r1 x23 xac xarray xd xdp xdpp xfkva xfmrcode xfmrlosses xg xhl xht
    xhx xl xlt xmatrix xneut xrconst xrdp xrharm xs xscale xscarray xshift xxt y yarray year yearly
    yscale yshift z z0 z0ang z0mag z1 z1ang z1mag z2 zipv zonelist
""")
